//! The verbs that verbs.h defines inline have no symbols: they call through the device's context.

use std::mem::{offset_of, size_of};

use super::{ibv_context, verbs_context};

/// Reads one slot of the `verbs_context` that ends with `context`, if the library's is that large.
///
/// # Safety
/// `context` is an open device, and `offset` is that of a slot of type `Option<F>`.
pub unsafe fn extended_slot<F: Copy>(context: *mut ibv_context, offset: usize) -> Option<F> {
    // SAFETY: an all-ones `abi_compat` promises that `sz` precedes the context, and `sz` says how far
    // back the slots reach. New slots are added at the front, so these offsets hold on newer libraries.
    unsafe {
        if (*context).abi_compat.addr() != usize::MAX {
            return None;
        }
        let start = context
            .cast::<u8>()
            .wrapping_sub(offset_of!(verbs_context, context));
        let size = start
            .wrapping_add(offset_of!(verbs_context, sz))
            .cast::<usize>()
            .read();
        if size < size_of::<verbs_context>() - offset {
            return None;
        }
        start.wrapping_add(offset).cast::<Option<F>>().read()
    }
}

/// Gives `slot` the type of the field that `_field` selects.
pub fn typed_as<F>(_field: fn(&verbs_context) -> Option<F>, slot: Option<F>) -> Option<F> {
    slot
}

/// A provider's extended operation, if it has it. Use it inside `unsafe`: the context must be an
/// open device.
macro_rules! extended_op {
    ($context:expr, $name:ident) => {
        $crate::sys::inline::typed_as(
            |all| all.$name,
            $crate::sys::inline::extended_slot(
                $context,
                std::mem::offset_of!($crate::sys::verbs_context, $name),
            ),
        )
    };
}
pub(crate) use extended_op;
