//! The real monitor, on real mappings.
#![expect(unsafe_code)]

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use estafet_rcache::{Access, Budget, Cache, Refusal, Registrar, Watcher};
use memmap2::{MmapMut, MmapOptions, RemapOptions};

const LEN: usize = 1 << 20;

/// In place of pinning, it notes the first word of the memory.
struct Snapshots;

impl Registrar for Snapshots {
    type Registration = u64;

    fn register(&mut self, range: Range<usize>, _: Access) -> Result<u64, Refusal> {
        // SAFETY: the tests pass memory of their own.
        Ok(unsafe { std::ptr::with_exposed_provenance::<u64>(range.start).read_unaligned() })
    }
}

type Cached = Cache<Snapshots, Watcher>;

/// One test at a time: neighbouring mappings merge, and a mapping has one watcher.
fn cache(regions: usize) -> (Cached, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    (Cache::new(Snapshots, Watcher::start().unwrap(), Budget { bytes: 1 << 40, regions }), turn)
}

/// The word that a registration of `bytes` holds, and whether that was a hit.
fn look(cache: &mut Cached, bytes: &[u8]) -> (u64, bool) {
    let start = bytes.as_ptr().expose_provenance();
    let hits = cache.statistics().hits;
    let lease = cache.acquire(start..start + bytes.len(), Access::RemoteRead).unwrap();
    let word = *cache.registration(&lease);
    cache.release(lease);
    (word, cache.statistics().hits > hits)
}

/// Look-ups miss while any change is under way.
fn is_kept(cache: &mut Cached, bytes: &[u8]) -> bool {
    (0..100).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        look(cache, bytes).1
    })
}

#[test]
fn only_private_anonymous_memory_that_nobody_else_watches_is_kept() {
    let (mut cache, _turn) = cache(100);
    let heap = vec![0; 5000];
    let stack = [0; 5000];
    assert!(is_kept(&mut cache, &heap) && is_kept(&mut cache, std::hint::black_box(&stack)));
    let file = rustix::fs::memfd_create("shared", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, LEN as u64).unwrap();
    // SAFETY: nothing else has the file.
    for map in unsafe { [MmapOptions::new().map_mut(&file), MmapOptions::new().map_copy(&file)] } {
        assert!(!is_kept(&mut cache, &map.unwrap()));
    }
    let mut second = Cache::new(Snapshots, Watcher::start().unwrap(), Budget { bytes: 1 << 40, regions: 100 });
    assert!(!is_kept(&mut second, &heap));
}

#[test]
fn a_mapping_is_not_split_and_a_change_to_any_part_ends_a_registration() {
    let (mut cache, _turn) = cache(1000);
    let mut map = MmapMut::map_anon(8 * LEN).unwrap();
    for part in map.chunks(LEN / 8).step_by(2) {
        _ = look(&mut cache, part);
    }
    // SAFETY: nothing borrows it.
    unsafe { map.remap(64 * LEN, RemapOptions::new().may_move(true)) }.unwrap();
    assert!(is_kept(&mut cache, &map[..LEN]) && is_kept(&mut cache, &map[LEN..2 * LEN]));
    // SAFETY: nothing borrows the pages that are discarded.
    unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, LEN / 2, LEN / 8) }.unwrap();
    assert!(!look(&mut cache, &map[..LEN]).1 && is_kept(&mut cache, &map[LEN..2 * LEN]));
    drop(map);
    while !cache.apply_changes() {}
    assert_eq!(cache.statistics().regions, 0);
}

/// Puts a System V segment that starts with `word` in the place of `bytes`, which raises no event.
fn attach_over(bytes: &mut [u8], word: u64) {
    // SAFETY: `bytes` is whole pages that the caller owns, and they stay mapped.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, bytes.len(), 0o600);
        assert_eq!(libc::shmat(segment, bytes.as_ptr().cast(), libc::SHM_REMAP), bytes.as_mut_ptr().cast());
        libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
    }
    bytes[..8].copy_from_slice(&word.to_ne_bytes());
}

#[test]
fn a_segment_that_is_attached_over_cached_pages_is_noticed() {
    let (mut cache, _turn) = cache(100);
    let mut map = MmapMut::map_anon(4 * LEN).unwrap();
    assert!(is_kept(&mut cache, &map[..LEN]) && is_kept(&mut cache, &map[2 * LEN..3 * LEN]));
    attach_over(&mut map[..LEN], 7);
    assert_eq!(look(&mut cache, &map[..LEN]), (7, false));

    // Anonymous memory comes back to the same place, and is watched again for the sake of a neighbouring buffer.
    attach_over(&mut map[2 * LEN..], 8);
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: it replaces pages that this test owns with others.
    unsafe {
        libc::mmap(map[2 * LEN..].as_mut_ptr().cast(), 2 * LEN, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
    };
    map[2 * LEN] = 9;
    assert!(is_kept(&mut cache, &map[3 * LEN..]));
    assert_eq!(look(&mut cache, &map[2 * LEN..3 * LEN]), (9, false));
}

/// NumPy advises huge pages for all of an array but its first page.
#[test]
fn a_buffer_that_spans_mappings_is_kept() {
    let (mut cache, _turn) = cache(100);
    let map = MmapMut::map_anon(2 * LEN).unwrap();
    assert!(is_kept(&mut cache, &map));
    map.advise_range(memmap2::Advice::DontDump, LEN, LEN).unwrap();
    assert!(is_kept(&mut cache, &map));
}

#[test]
fn more_changes_than_the_queue_holds_lose_none() {
    let (mut cache, _turn) = cache(100);
    let map = MmapMut::map_anon(2 * LEN).unwrap();
    assert!(is_kept(&mut cache, &map[..LEN]));
    for offset in std::iter::repeat_n(LEN, 2000).chain([0]) {
        // SAFETY: it holds only zeros.
        unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, LEN) }.unwrap();
    }
    while !cache.apply_changes() {}
    assert!(!look(&mut cache, &map[..LEN]).1);
}

/// Field case 22. An address that one thread is still unmapping may be another's already.
#[test]
fn threads_that_map_and_unmap_never_stall_and_never_see_old_pages() {
    let (cache, _turn) = cache(4);
    let cache = Mutex::new(cache);
    let began = Instant::now();
    std::thread::scope(|scope| {
        for thread in 0..4u64 {
            let cache = &cache;
            scope.spawn(move || {
                for round in 0..3000 {
                    assert!(began.elapsed() < Duration::from_secs(120), "the watchdog has fired");
                    let mut map = MmapMut::map_anon(LEN).unwrap();
                    let word = round << 8 | thread;
                    map[..8].copy_from_slice(&word.to_ne_bytes());
                    assert_eq!(look(&mut cache.lock().unwrap(), &map).0, word);
                }
            });
        }
    });
}

#[test]
fn a_child_that_keeps_the_descriptor_holds_up_no_unmapping_after_the_end() {
    let (mut cache, _turn) = cache(100);
    let map = MmapMut::map_anon(LEN).unwrap();
    assert!(is_kept(&mut cache, &map));
    // SAFETY: the child only sleeps. Its end is the watchdog.
    unsafe {
        let child = libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as libc::pid_t;
        if child == 0 {
            libc::_exit(libc::sleep(30) as _);
        }
        drop((cache, map));
        let mut status = 0;
        libc::kill(child, libc::SIGKILL);
        assert!(libc::waitpid(child, &raw mut status, 0) == child && libc::WIFSIGNALED(status));
    }
}
