//! Buffers that are not contiguous.

use std::ffi::c_void;
use std::sync::Arc;

use estafet_engine::{Layout, LayoutBuilder, LayoutError, Strided, StridedMut};

use crate::error::{array, bad_argument, code, estafet_code, non_null};

/// Where the bytes of one instance of a datatype lie. It never changes, and any number of threads may use it.
pub struct estafet_layout(pub(crate) Arc<Layout>);

/// A part of a layout: `count` items, of which the first lies at `offset` and each further one `stride` bytes on.
#[repr(C)]
pub struct estafet_run {
    pub offset: isize,
    pub count: usize,
    pub stride: isize,
    /// An item is this many contiguous bytes,
    pub len: usize,
    /// or, if this is not null, one instance of it.
    pub nested: *const estafet_layout,
}

/// `count` instances of a layout. The offsets of the first count from `origin`, which may be null if they are addresses.
#[repr(C)]
pub struct estafet_strided {
    pub origin: *mut c_void,
    pub count: usize,
    pub layout: *const estafet_layout,
}

/// A buffer with this as its `convert` has an [`estafet_strided`] as its `data`. It is never called.
pub static STRIDED: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) = {
    extern "C" fn marker(_: *mut c_void, _: *mut c_void, _: usize) {
        unreachable!("only Estafet can read a strided buffer");
    }
    marker
};

impl From<LayoutError> for estafet_code {
    fn from(error: LayoutError) -> Self {
        bad_argument(error)
    }
}

impl estafet_strided {
    /// # Safety
    /// `strided` and its layout are null or valid.
    unsafe fn parts(strided: *const Self) -> Result<(*mut u8, usize, Arc<Layout>), estafet_code> {
        // SAFETY: that is this function's condition.
        unsafe {
            let strided = non_null(strided.as_ref(), "strided")?;
            let layout = non_null(strided.layout.as_ref(), "strided.layout")?;
            Ok((strided.origin.cast(), strided.count, Arc::clone(&layout.0)))
        }
    }

    /// # Safety
    /// The same, and the bytes are left alone while the result is in use.
    pub(crate) unsafe fn readable(strided: *const Self) -> Result<Strided, estafet_code> {
        // SAFETY: that is this function's condition.
        unsafe {
            let (origin, count, layout) = Self::parts(strided)?;
            Ok(Strided::new(origin, count, layout)?)
        }
    }

    /// # Safety
    /// As for [`readable`](Self::readable).
    pub(crate) unsafe fn writable(strided: *const Self) -> Result<StridedMut, estafet_code> {
        // SAFETY: that is this function's condition.
        unsafe {
            let (origin, count, layout) = Self::parts(strided)?;
            Ok(StridedMut::new(origin, count, layout)?)
        }
    }
}

/// Makes the layout that consists of `runs`, in their order, and whose instances lie `extent` bytes apart. Its memory
/// grows with the number of runs, whatever their counts. The layouts in them may be freed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_create_layout(
    runs: *const estafet_run,
    run_count: usize,
    extent: isize,
    layout: *mut *mut estafet_layout,
) -> estafet_code {
    // SAFETY: `runs` has `run_count` elements, each `nested` is null or valid, and `layout` is null or writable.
    code(|| unsafe {
        let into = non_null(std::ptr::NonNull::new(layout), "layout")?;
        let mut builder = LayoutBuilder::default();
        for index in 0..run_count {
            non_null(runs.as_ref(), "runs")?;
            let run = &*runs.add(index);
            match run.nested.as_ref() {
                Some(nested) => builder.nested(run.offset, run.count, run.stride, &nested.0)?,
                None => builder.blocks(run.offset, run.count, run.stride, run.len)?,
            }
        }
        into.write(Box::into_raw(Box::new(estafet_layout(Arc::new(builder.finish(extent))))));
        Ok(())
    })
}

/// Frees a layout. Operations that have started with it go on. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_free_layout(layout: *mut estafet_layout) {
    if !layout.is_null() {
        // SAFETY: `estafet_create_layout` has boxed it, and the caller frees it once.
        drop(unsafe { Box::from_raw(layout) });
    }
}

/// Copies the `len` bytes of a strided buffer that a message would have at `offset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_pack(
    strided: *const estafet_strided,
    offset: usize,
    into: *mut c_void,
    len: usize,
) -> estafet_code {
    // SAFETY: `strided` is null or valid, and `into` is null or has `len` bytes.
    code(|| unsafe {
        let from = estafet_strided::readable(strided)?;
        if offset > from.len() || len > from.len() - offset {
            return Err(bad_argument("`offset` and `len` reach past the end of `strided`"));
        }
        if len > 0 {
            let into = non_null(std::ptr::NonNull::new(into), "into")?;
            from.pack(offset, std::slice::from_raw_parts_mut(into.as_ptr().cast(), len));
        }
        Ok(())
    })
}

/// The reverse of `estafet_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_unpack(
    strided: *const estafet_strided,
    offset: usize,
    from: *const c_void,
    len: usize,
) -> estafet_code {
    // SAFETY: `strided` is null or valid, and `from` is null or has `len` bytes.
    code(|| unsafe {
        let into = estafet_strided::writable(strided)?;
        if offset > into.capacity() || len > into.capacity() - offset {
            return Err(bad_argument("`offset` and `len` reach past the end of `strided`"));
        }
        into.unpack(offset, array(from.cast(), len, "from")?);
        Ok(())
    })
}

/// Finds the byte of a strided buffer that a message would have at `offset`, without touching it. `*len`, which is not
/// zero, is cut down to what is contiguous from there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn estafet_locate(
    strided: *const estafet_strided,
    offset: usize,
    address: Option<&mut *mut c_void>,
    len: Option<&mut usize>,
) -> estafet_code {
    code(|| {
        // SAFETY: `strided` is null or valid, and none of its bytes is read.
        let buffer = unsafe { estafet_strided::readable(strided) }?;
        let (address, len) = (non_null(address, "address")?, non_null(len, "len")?);
        if *len == 0 || offset > buffer.len() || *len > buffer.len() - offset {
            return Err(bad_argument("`*len` is zero, or reaches past the end of `strided`"));
        }
        let (start, contiguous) = buffer.locate(offset..offset + *len);
        (*address, *len) = (start.cast(), contiguous);
        Ok(())
    })
}
