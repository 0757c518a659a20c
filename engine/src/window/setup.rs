//! Making a window. Each rank tells all the others of its memory, maps what it can of theirs, and agrees on that.
#![expect(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use estafet_coll::Reduction;
use estafet_datatype::{Element, Op, RegionMut};
use estafet_osc::{CustomUpdate, Epochs, Memory, Origin, SharedWindow};
use estafet_progress::Host;
use estafet_shm::{Locator, Mapping, Segment};

use super::{Target, Window};
use crate::api::{Error, Result};
use crate::collective_args::Collective;
use crate::collectives::Blocking;
use crate::group::Group;
use crate::local::Counter;
use crate::profiler::Call;
use crate::state::Runnable;

/// What memory a window has.
pub enum Flavor {
    /// The program's own.
    Given(RegionMut),
    /// This many bytes of zeros, which the window owns.
    Allocated(usize),
    /// What is attached later.
    Dynamic,
}

/// What a rank tells the others.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Record {
    len: u64,
    /// Zero unless it may share memory.
    host: u64,
    /// Zero unless its window is in shared memory.
    locator: u64,
    number: u32,
    unit: u32,
}

/// In place of a length: the rank has no memory for its window.
const FAILED: u64 = u64::MAX - 1;

fn allocate<C>(group: &Group<C>, len: usize) -> io::Result<(Arc<SharedWindow>, Option<Segment>)> {
    let whole = len.checked_add(SharedWindow::HEADER_LEN).ok_or(io::ErrorKind::OutOfMemory)?;
    let shared = || {
        let segment = Segment::create(group.local.owner)?;
        segment.grow(whole).and_then(|()| Ok((segment.map(0..whole)?, Some(segment))))
    };
    // Unlike a shared mapping, a private one is refused if the host could never back it.
    let private = (Mapping::private(whole)?, None);
    let (mapping, segment) = group.local.host.and_then(|_| shared().ok()).unwrap_or(private);
    Ok((SharedWindow::new(mapping, len, std::process::id()).into(), segment))
}

/// # Safety
/// `items` is left alone while the region is in use, and has no padding.
unsafe fn region_of<T>(items: &mut [T]) -> RegionMut {
    // SAFETY: the caller vouches for it.
    unsafe { RegionMut::new(items.as_mut_ptr().cast(), size_of_val(items)) }
}

impl<C: Runnable> Window<C> {
    /// Every rank of `group` calls it, with the same `series`: see [`Blocking::new`]. A displacement into this rank's
    /// window counts in `unit` bytes.
    pub fn create(
        host: &impl Host,
        group: Arc<Group<C>>,
        series: u64,
        flavor: Flavor,
        unit: u32,
        custom: Option<CustomUpdate>,
    ) -> Result<Self> {
        let local = Arc::clone(&group.local);
        let _timer = local.time(Call::Epoch, 0);
        let (rank, size) = (group.ranks.own(), group.ranks.size());
        let mut segment = None;
        let (memory, own, len) = match flavor {
            Flavor::Given(region) => (Memory::Given(region), region, region.capacity() as u64),
            Flavor::Dynamic => (Memory::Dynamic(BTreeMap::new()), RegionMut::EMPTY, u64::MAX),
            Flavor::Allocated(len) => match allocate(&group, len) {
                Ok((shared, shareable)) => {
                    segment = shareable;
                    (Memory::Allocated(Arc::clone(&shared)), shared.bytes(), len as u64)
                }
                Err(_) => (Memory::Given(RegionMut::EMPTY), RegionMut::EMPTY, FAILED),
            },
        };
        let own_shared = if let Memory::Allocated(shared) = &memory { Some(Arc::clone(shared)) } else { None };
        let epochs = Arc::new(Epochs::new(size));
        let state = estafet_osc::Window::new(
            memory,
            Origin::new(rank as u32, size),
            Arc::clone(&epochs),
            group.ranks.context.0,
            custom.clone(),
        );
        let number = group.progress.with(|it| it.osc.add(state));

        let Locator(locator) = segment.as_ref().map(Segment::locator).unwrap_or_default();
        let record = Record { len, host: group.local.host.map_or(0, |host| host | 1), locator, number, unit };
        let mut collectives = Blocking::new(Arc::clone(&group), series);
        let targets = Self::exchange(host, &group, &mut collectives, record, own_shared);
        let targets = targets.inspect_err(|_| group.progress.with(|state| state.osc.remove(number)))?;

        let is_all_shared = targets.iter().all(|target| target.shared.is_some());
        if is_all_shared {
            group.progress.with(|state| state.osc.stop_serving(number));
        } else {
            group.local.served_windows.fetch_add(1, Relaxed);
        }
        group.progress.add_urgency(targets.iter().any(|target| target.is_remote).into());
        Ok(Self {
            group,
            collectives: Mutex::new(collectives),
            number,
            own,
            targets,
            is_all_shared,
            custom,
            epochs,
            locking: Mutex::default(),
            exposure: Mutex::default(),
            syncs: Counter::default(),
        })
    }

    fn exchange(
        host: &impl Host,
        group: &Group<C>,
        collectives: &mut Blocking<C>,
        own: Record,
        own_shared: Option<Arc<SharedWindow>>,
    ) -> Result<Box<[Target]>> {
        let (mut sent, mut records) = ([own], vec![Record::default(); group.ranks.size()]);
        // SAFETY: both are left alone until the collective has returned, and a record has no padding.
        let (from, into) = unsafe { (region_of(&mut sent).readable(), region_of(&mut records)) };
        collectives.run(host, Collective::Gather(from, into, None))?;
        if let Some(rank) = records.iter().position(|record| record.len == FAILED) {
            let name = group.name_of(rank as u32);
            return Err(Error::NoMemory(format!("{name} has no memory for its part of a window; make it smaller")));
        }

        let is_local = |record: &Record| own.host != 0 && record.host == own.host && record.locator != 0;
        let map = |rank: usize, record: &Record| {
            let segment = Segment::open(Locator(record.locator), group.owner_of(rank as u32)?).ok()?;
            let mapping = segment.map(0..SharedWindow::HEADER_LEN.checked_add(record.len as usize)?).ok()?;
            Some(Arc::new(SharedWindow::new(mapping, record.len as usize, std::process::id())))
        };
        let target = |(rank, record): (usize, &Record)| {
            let is_own = rank == group.ranks.own();
            let shared =
                if is_own { own_shared.clone() } else { is_local(record).then(|| map(rank, record)).flatten() };
            let is_remote = !is_own && (own.host == 0 || record.host != own.host);
            let direct = shared.as_ref().filter(|_| group.local.profiler.is_none()).map(|shared| shared.bytes());
            Target {
                number: record.number,
                unit: record.unit as isize,
                len: record.len as usize,
                is_remote,
                shared,
                direct,
            }
        };
        let mut targets = Box::from_iter(records.iter().enumerate().map(target));

        // This also keeps every segment open until all have mapped it.
        let mut all_have_mapped =
            [targets.iter().zip(&records).all(|(it, record)| it.shared.is_some() || !is_local(record)) as u8];
        // SAFETY: it is left alone until the collective has returned.
        let (flag, and) = (unsafe { region_of(&mut all_have_mapped) }, Reduction::Builtin(Op::BitAnd, Element::U8));
        collectives.run(host, Collective::Reduce(&and, flag.readable(), flag, None))?;
        if all_have_mapped == [0] {
            for target in &mut targets {
                target.shared = None;
                target.direct = None;
            }
        }
        Ok(targets)
    }
}
