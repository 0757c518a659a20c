//! Whether this kernel tells of every way in which a pinned page can leave its address.
//!
//! Linux does from 5.19. Distributions carry fixes back to earlier releases, so those are tested.
#![expect(unsafe_code)]

use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use memmap2::MmapMut;
use rustix::event::{Timespec, epoll};
use rustix::pipe::{IoSliceRaw, SpliceFlags, vmsplice};

use crate::userfault::Userfault;

/// How long a thread may take to start and unmap a page.
const UNMAP_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

const TESTS: [fn() -> io::Result<bool>; 3] =
    [shows_a_replaced_mapping, keeps_a_pinned_page_on_write, counts_concurrent_unmappings];

/// A test that cannot run counts as failed.
pub fn reports_every_change() -> bool {
    has_the_fixes(&rustix::system::uname().release().to_string_lossy())
        || TESTS.iter().all(|test| test().unwrap_or(false))
}

fn has_the_fixes(release: &str) -> bool {
    release.split(['.', '-']).take(2).map(|number| number.parse().unwrap_or(0)).ge([5u32, 19])
}

fn new_page() -> io::Result<MmapMut> {
    MmapMut::map_anon(rustix::param::page_size())
}

fn range_of(page: &[u8]) -> Range<usize> {
    page.as_ptr().addr()..page.as_ptr().addr() + page.len()
}

/// Before 5.13, [`Userfault::probe`] had no request to make.
fn shows_a_replaced_mapping() -> io::Result<bool> {
    Ok(Userfault::open()?.can_probe())
}

/// From 5.9 to 5.18, a write to a page that had been write-protected moved the process to a copy, if anything else had
/// a reference to the page. A pipe holds that reference here, as an adapter would.
fn keeps_a_pinned_page_on_write() -> io::Result<bool> {
    let (mut reader, writer) = io::pipe()?;
    let mut page = new_page()?;
    page[0] = 1;
    lend(&page[..1], writer.as_fd())?;
    let mut page = page.make_read_only()?.make_mut()?;
    page[0] = 2;
    let mut pinned = [0];
    reader.read_exact(&mut pinned)?;
    Ok(pinned[0] == page[0])
}

/// Gives `pipe`, which is the end for writing, a reference to the page of `bytes`.
fn lend(bytes: &[u8], pipe: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: at the end for writing the kernel only reads the bytes, and it keeps their page alive itself.
    unsafe { vmsplice(pipe, &[IoSliceRaw::from_slice(bytes)], SpliceFlags::empty()) }?;
    Ok(())
}

/// Before 5.15, the end of one unmapping made [`Userfault::is_changing`] false while another was still under way.
fn counts_concurrent_unmappings() -> io::Result<bool> {
    let pages = [new_page()?, new_page()?];
    let mut threads = Vec::new();
    let test = || {
        let userfault = Userfault::open()?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // Edge-triggered, so that the second event shows while the first is unread.
        epoll::add(&events, &userfault, epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET)?;
        for page in pages {
            userfault.watch(&range_of(&page))?;
            // If no thread can start, the page stays mapped: unmapping it here would wait for this very thread.
            let page = ManuallyDrop::new(page);
            let unmap = move || drop(ManuallyDrop::into_inner(page));
            threads.push(estafet_sys::spawn_with_signals_blocked("estafet-rcache", unmap)?);
            let mut ready = Vec::with_capacity(1);
            let wait = || epoll::wait(&events, rustix::buffer::spare_capacity(&mut ready), Some(&UNMAP_TIMEOUT));
            if rustix::io::retry_on_intr(wait)? == 0 {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        // Events are read in order, so this lets the first thread end.
        userfault.next().ok_or(io::ErrorKind::NotFound)?;
        _ = threads.remove(0).join();
        Ok(userfault.is_changing())
    };
    let outcome = test();
    // Closing the descriptor has let the others go on.
    threads.into_iter().for_each(|thread| _ = thread.join());
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_from_5_19_needs_no_test() {
        assert!(["5.19.0", "6.1.0", "10.0-rc1"].into_iter().all(has_the_fixes));
        assert!(
            !["4.18.0-553.el8_10.x86_64", "5.15.0-91-generic", "5.18.19", "5.4.0", ""].into_iter().any(has_the_fixes)
        );
    }

    #[test]
    fn the_tests_agree_with_the_release() {
        assert_eq!(TESTS.iter().all(|test| test().unwrap()), reports_every_change());
    }

    #[test]
    #[ignore = "`cargo xtask verbs` runs it in a guest"]
    fn linux_5_10_fails_each_test() {
        assert_eq!(TESTS.map(|test| test().unwrap()), [false; 3]);
        assert!(!reports_every_change());
    }
}
