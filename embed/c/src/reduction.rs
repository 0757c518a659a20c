//! How the elements of a reduction, or of an accumulate, are combined.

use std::ffi::c_void;

use estafet_engine::{Custom, Element, Op, Reduction, Region, RegionMut, Update};

use crate::error::{bad_argument, estafet_code, non_null};
use crate::host::UserData;

/// An operation: a function of the caller's.
pub const ESTAFET_OP_CUSTOM: u32 = 0;
/// Integers wrap round.
pub const ESTAFET_OP_SUM: u32 = 1;
pub const ESTAFET_OP_PRODUCT: u32 = 2;
pub const ESTAFET_OP_MIN: u32 = 3;
pub const ESTAFET_OP_MAX: u32 = 4;
pub const ESTAFET_OP_BIT_AND: u32 = 5;
pub const ESTAFET_OP_BIT_OR: u32 = 6;
pub const ESTAFET_OP_BIT_XOR: u32 = 7;
/// For accumulates only: the target's elements become the origin's.
pub const ESTAFET_OP_REPLACE: u32 = 8;
/// For accumulates only: they stay as they are.
pub const ESTAFET_OP_KEEP: u32 = 9;

/// A kind of number: an integer of 1, 2, 4 or 8 bytes.
pub const ESTAFET_NUMBER_SIGNED: u32 = 0;
pub const ESTAFET_NUMBER_UNSIGNED: u32 = 1;
/// A `float` or a `double`.
pub const ESTAFET_NUMBER_FLOAT: u32 = 2;

/// An associative operation, and its elements.
#[repr(C)]
pub struct estafet_reduction {
    pub op: u32,
    /// The kind of number, for the operations from `ESTAFET_OP_SUM` to `ESTAFET_OP_BIT_XOR`.
    pub number: u32,
    /// In bytes. It is not zero.
    pub element_len: usize,
    /// For `ESTAFET_OP_CUSTOM` in a collective: combines the `len` bytes of elements at `left` with those at `right`, in
    /// that order, into `right`. It runs on any thread that calls Estafet, and must not do so itself.
    pub apply:
        Option<unsafe extern "C" fn(user_data: *mut c_void, left: *const c_void, right: *mut c_void, len: usize)>,
    pub user_data: *mut c_void,
    /// Unless this is set, `apply` gets its operands in the order of their ranks.
    pub is_commutative: bool,
    /// For `ESTAFET_OP_CUSTOM` in an accumulate: what the `update` of the target's window is given.
    pub code: u32,
}

impl estafet_reduction {
    #[inline(always)]
    pub(crate) fn op(&self) -> Option<Op> {
        Some(match self.op {
            ESTAFET_OP_SUM => Op::Sum,
            ESTAFET_OP_PRODUCT => Op::Product,
            ESTAFET_OP_MIN => Op::Min,
            ESTAFET_OP_MAX => Op::Max,
            ESTAFET_OP_BIT_AND => Op::BitAnd,
            ESTAFET_OP_BIT_OR => Op::BitOr,
            ESTAFET_OP_BIT_XOR => Op::BitXor,
            _ => return None,
        })
    }

    #[inline(always)]
    pub(crate) fn element(&self) -> Option<Element> {
        Some(match (self.number, self.element_len) {
            (ESTAFET_NUMBER_FLOAT, 8) => Element::F64,
            (ESTAFET_NUMBER_FLOAT, 4) => Element::F32,
            (ESTAFET_NUMBER_SIGNED, 1) => Element::I8,
            (ESTAFET_NUMBER_SIGNED, 2) => Element::I16,
            (ESTAFET_NUMBER_SIGNED, 4) => Element::I32,
            (ESTAFET_NUMBER_SIGNED, 8) => Element::I64,
            (ESTAFET_NUMBER_UNSIGNED, 1) => Element::U8,
            (ESTAFET_NUMBER_UNSIGNED, 2) => Element::U16,
            (ESTAFET_NUMBER_UNSIGNED, 4) => Element::U32,
            (ESTAFET_NUMBER_UNSIGNED, 8) => Element::U64,
            _ => return None,
        })
    }

    #[inline(always)]
    fn builtin(&self) -> Result<(Op, Element), estafet_code> {
        let op = self.op().ok_or_else(|| bad_argument("there is no such `reduction.op` for this call"))?;
        let element =
            self.element().ok_or_else(|| bad_argument("there is no such `reduction.number` of that `element_len`"))?;
        Ok((op, element))
    }

    #[inline(always)]
    pub(crate) fn for_collective(reduction: Option<&Self>) -> Result<Reduction, estafet_code> {
        let reduction = non_null(reduction, "reduction")?;
        if reduction.op != ESTAFET_OP_CUSTOM {
            return reduction.builtin().map(|(op, element)| Reduction::Builtin(op, element));
        }
        let apply = non_null(reduction.apply, "reduction.apply")?;
        let user_data = UserData::new(reduction.user_data);
        // SAFETY: the caller gave this function for this argument, and both regions have that length.
        let apply = Box::new(move |left: Region, right: RegionMut| unsafe {
            apply(user_data.get(), left.start().cast(), right.start().cast(), left.len());
        });
        let &Self { element_len, is_commutative, .. } = reduction;
        Ok(Reduction::Custom(Custom { element_len, is_commutative, apply }))
    }

    #[inline(always)]
    pub(crate) fn for_accumulate(&self) -> Result<Update, estafet_code> {
        match self.op {
            ESTAFET_OP_CUSTOM => Ok(Update::Custom(self.code)),
            ESTAFET_OP_REPLACE => Ok(Update::Replace),
            ESTAFET_OP_KEEP => Ok(Update::Keep),
            _ => self.builtin().map(|(op, element)| Update::Builtin(op, element)),
        }
    }
}
