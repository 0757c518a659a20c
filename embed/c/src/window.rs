//! Windows, and the operations on them. `epochs` has their synchronisation.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use estafet_engine::{
    Buffer, BufferMut, CustomUpdate, Destination, Flavor, Operation, Region, RegionMut, Shape, Window,
};

use crate::collectives::estafet_block;
use crate::error::{bad_argument, code, estafet_code, non_null};
use crate::host::{HostProgress, UserData};
use crate::layout::{STRIDED, estafet_layout, estafet_strided};
use crate::reduction::estafet_reduction;
use crate::team::estafet_team;
use crate::types::{Callback, estafet_buffer, estafet_callback, is_memory};

/// A window's flavor: it exposes the caller's own `memory`.
pub const ESTAFET_WINDOW_GIVEN: u32 = 0;
/// It exposes `memory.len` bytes of zeros that it owns. Ranks of the same host reach those by loads and stores.
pub const ESTAFET_WINDOW_ALLOCATED: u32 = 1;
/// It exposes what is attached later. Displacements are addresses.
pub const ESTAFET_WINDOW_DYNAMIC: u32 = 2;

/// One rank's end of a window. Other ranks' operations on it are served also while this one is outside Estafet.
pub struct estafet_window {
    pub(crate) window: Arc<Window<Callback>>,
    pub(crate) host: HostProgress,
}

/// How to make a window. Every rank gives the same flavor.
#[repr(C)]
pub struct estafet_window_options {
    pub flavor: u32,
    /// The bytes that one unit of a displacement into this rank's window stands for. It is not zero.
    pub unit: u32,
    pub memory: estafet_block,
    /// Null, or what does an accumulate with `ESTAFET_OP_CUSTOM`: it combines the `len` bytes of elements at `from` into
    /// those at `into`, and says whether it knows that `code`. Neither need be aligned. It runs on any thread, Estafet's own
    /// too, at the origin or at the target, and must not call Estafet except to pack and unpack.
    pub update: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            code: u32,
            from: *const c_void,
            into: *mut c_void,
            len: usize,
        ) -> bool,
    >,
    pub user_data: *mut c_void,
}

/// Bytes of a rank's window.
#[repr(C)]
pub struct estafet_target {
    pub rank: u32,
    /// They start this many of that rank's units into its window,
    pub displacement: isize,
    /// and this many bytes further.
    pub offset: isize,
    /// They are this many contiguous bytes,
    pub count: usize,
    /// or, if this is not null, that many instances of it.
    pub layout: *const estafet_layout,
}

/// Makes a window. Every rank of `team` calls it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_create_window(
    team: Option<&estafet_team>,
    options: Option<&estafet_window_options>,
    window: *mut *mut estafet_window,
) -> estafet_code {
    code(|| {
        let team = non_null(team, "team")?;
        let options = non_null(options, "options")?;
        let into = non_null(NonNull::new(window), "window")?;
        let flavor = match options.flavor {
            _ if options.unit == 0 => return Err(bad_argument("`options.unit` is zero")),
            // SAFETY: the memory is valid until the window is freed, and epochs keep conflicting accesses apart.
            ESTAFET_WINDOW_GIVEN => Flavor::Given(unsafe { options.memory.output() }?),
            ESTAFET_WINDOW_ALLOCATED => Flavor::Allocated(options.memory.len),
            ESTAFET_WINDOW_DYNAMIC => Flavor::Dynamic,
            _ => return Err(bad_argument("there is no such `options.flavor`")),
        };
        let user_data = UserData::new(options.user_data);
        let custom = options.update.map(|update| -> CustomUpdate {
            // SAFETY: the caller gave this function for this argument, and both regions have that length.
            Arc::new(move |code, from: Region, into: RegionMut| unsafe {
                update(user_data.get(), code, from.start().cast(), into.start().cast(), from.len())
            })
        });
        let made =
            Window::create(&team.host, Arc::clone(&team.group), team.next_series(), flavor, options.unit, custom)?;
        // SAFETY: it is not null, so it is writable.
        unsafe { into.write(Box::into_raw(Box::new(estafet_window { window: Arc::new(made), host: team.host }))) };
        Ok(())
    })
}

/// Returns when every rank has called it, and frees the window. After an error the window stays, and so must its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_free_window(window: *mut estafet_window) -> estafet_code {
    // SAFETY: it is null, or `estafet_create_window` has boxed it and this is the last call.
    code(|| unsafe {
        let open = non_null(window.as_ref(), "window")?;
        open.window.free(&open.host)?;
        drop(Box::from_raw(window));
        Ok(())
    })
}

/// The memory that this rank exposes. It is empty for a dynamic window, and for null.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_window_memory(window: Option<&estafet_window>) -> estafet_block {
    let memory = window.map_or(RegionMut::EMPTY, |it| it.window.memory());
    let data = if memory.capacity() == 0 { std::ptr::null_mut() } else { memory.start().cast() };
    estafet_block { data, len: memory.capacity() }
}

/// Adds `memory` to a dynamic window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_attach(window: Option<&estafet_window>, memory: estafet_block) -> estafet_code {
    // SAFETY: the memory is valid until it is detached, and epochs keep conflicting accesses apart.
    code(|| Ok(non_null(window, "window")?.window.attach(unsafe { memory.output() }?)?))
}

/// Takes out the memory that has been attached at `start`.
#[unsafe(no_mangle)]
pub extern "C" fn estafet_detach(window: Option<&estafet_window>, start: *const c_void) -> estafet_code {
    // An empty region never has a null start.
    let start = if start.is_null() { Region::EMPTY.start() } else { start.cast() };
    code(|| Ok(non_null(window, "window")?.window.detach(start.addr())?))
}

/// # Safety
/// `buffer` is null or valid, and its bytes are left alone while the result is in use.
#[inline(always)]
unsafe fn output(buffer: *const estafet_buffer) -> Result<BufferMut, estafet_code> {
    // SAFETY: that is this function's condition, and only `estafet_strided_buffer` sets that `convert`.
    unsafe {
        let buffer = non_null(buffer.as_ref(), "buffer")?;
        match buffer.convert {
            None => estafet_block { data: buffer.data, len: buffer.len }.output().map(BufferMut::Contiguous),
            Some(convert) if std::ptr::fn_addr_eq(convert, STRIDED) => {
                estafet_strided::writable(buffer.data.cast()).map(BufferMut::Strided)
            }
            Some(_) => Err(bad_argument("a one-sided call takes no `buffer.convert` of the caller's")),
        }
    }
}

/// # Safety
/// As for [`output`].
#[inline(always)]
unsafe fn input(buffer: *const estafet_buffer) -> Result<Buffer, estafet_code> {
    // SAFETY: that is this function's condition, and nothing writes through the result.
    unsafe { output(buffer) }.map(|buffer| buffer.readable())
}

/// # Safety
/// `data` is null, or has `len` bytes that are left alone while the result is in use.
#[inline(always)]
unsafe fn region(data: *const c_void, len: usize) -> Option<RegionMut> {
    // SAFETY: that is this function's condition.
    (!data.is_null() && is_memory(data, len)).then(|| unsafe { RegionMut::new(data.cast_mut().cast(), len) })
}

/// # Safety
/// The layout of `target` is null or valid.
#[inline(never)]
unsafe fn start(
    window: Option<&estafet_window>,
    target: Option<&estafet_target>,
    operation: Operation,
) -> Result<(), estafet_code> {
    let estafet_window { window, host } = non_null(window, "window")?;
    let &estafet_target { rank, displacement, offset, count, layout } = non_null(target, "target")?;
    // SAFETY: that is this function's condition.
    let shape = match unsafe { layout.as_ref() } {
        Some(layout) => Shape::Strided(count, Arc::clone(&layout.0)),
        None => Shape::Contiguous(count),
    };
    Ok(window.start(host, Destination { rank, displacement, offset, shape }, &operation)?)
}

/// Starts a write of `from` to `target`. Like the other operations it needs an access epoch, and its buffers are in use
/// until a flush, a notification or the end of the epoch. A failure at the target is reported then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_put(
    window: Option<&estafet_window>,
    target: Option<&estafet_target>,
    from: *const estafet_buffer,
) -> estafet_code {
    // SAFETY: the buffer and the layout are null or valid, and the bytes are left alone until the operation has ended.
    code(|| unsafe { start(window, target, Operation::Put(input(from)?)) })
}

/// Starts a read of `target`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_get(
    window: Option<&estafet_window>,
    target: Option<&estafet_target>,
    into: *const estafet_buffer,
) -> estafet_code {
    // SAFETY: the buffer and the layout are null or valid, and the bytes are left alone until the operation has ended.
    code(|| unsafe { start(window, target, Operation::Get(output(into)?)) })
}

/// Starts combining `from` into `target`. Each element is updated atomically, and one origin's updates keep their order.
/// `result`, unless it is null, gets the elements as they were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_accumulate(
    window: Option<&estafet_window>,
    target: Option<&estafet_target>,
    reduction: Option<&estafet_reduction>,
    from: *const estafet_buffer,
    result: *const estafet_buffer,
) -> estafet_code {
    // SAFETY: the buffers and the layout are null or valid, and the bytes are left alone until the operation has ended.
    code(|| unsafe {
        let reduction = non_null(reduction, "reduction")?;
        let update = reduction.for_accumulate()?;
        let result = if result.is_null() { None } else { Some(output(result)?) };
        let element_len = reduction.element_len;
        start(window, target, Operation::Accumulate { update, element_len, from: input(from)?, result })
    })
}

/// A fast path: ends a put of contiguous bytes here and now, or does nothing at all and returns false, as it always does
/// unless that rank's window is in shared memory. Then use `estafet_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_put_now(
    window: Option<&estafet_window>,
    rank: u32,
    displacement: isize,
    from: *const c_void,
    len: usize,
) -> bool {
    // SAFETY: it has that length, and is not used after this call.
    window
        .zip(unsafe { region(from, len) })
        .is_some_and(|(it, from)| it.window.try_put(rank, displacement, from.readable()))
}

/// The same for `estafet_get`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_get_now(
    window: Option<&estafet_window>,
    rank: u32,
    displacement: isize,
    into: *mut c_void,
    len: usize,
) -> bool {
    // SAFETY: it has that length, and is not used after this call.
    window.zip(unsafe { region(into, len) }).is_some_and(|(it, into)| it.window.try_get(rank, displacement, into))
}

/// The same for `estafet_accumulate` of one element. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_accumulate_now(
    window: Option<&estafet_window>,
    rank: u32,
    displacement: isize,
    reduction: Option<&estafet_reduction>,
    from: *const c_void,
    result: *mut c_void,
) -> bool {
    let (Some(it), Some(reduction)) = (window, reduction) else { return false };
    let (Some(op), Some(element)) = (reduction.op(), reduction.element()) else { return false };
    // SAFETY: each has one element, and is not used after this call.
    let (from, old) = unsafe { (region(from, element.size()), region(result, element.size())) };
    from.is_some_and(|from| it.window.try_update(rank, displacement, op, element, from.readable(), old))
}

/// Starts an atomic replacement of `target`, which has up to 16 contiguous bytes, by `desired` if it equals `expected`.
/// `result` gets it as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_compare_and_swap(
    window: Option<&estafet_window>,
    target: Option<&estafet_target>,
    desired: *const c_void,
    expected: *const c_void,
    result: *mut c_void,
) -> estafet_code {
    // SAFETY: each pointer is null or has the target's length, and is left alone until the operation has ended.
    code(|| unsafe {
        let len = non_null(target, "target")?.count;
        let block = |data: *const c_void| estafet_block { data: data.cast_mut(), len };
        let [new, expected] = [block(desired).input()?, block(expected).input()?];
        start(window, target, Operation::CompareAndSwap { new, expected, result: block(result).output()? })
    })
}

/// Tells the `run` of `callback` when the buffers of the operations so far on `rank` are free, perhaps before it returns.
/// After a failure, `run` finds the text in `estafet_last_error`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_notify(
    window: Option<&estafet_window>,
    rank: u32,
    callback: Option<NonNull<estafet_callback>>,
) -> estafet_code {
    code(|| {
        // SAFETY: `callback` is null, or valid until it has run.
        let callback = unsafe { Callback::checked(callback) }?;
        non_null(window, "window")?.window.notify(rank, move |outcome| callback.run_with(outcome));
        Ok(())
    })
}
