//! Pointers to the objects that the program holds.

use std::ops::Deref;
use std::ptr::NonNull;

/// A pointer to an object that lives from its create call to its destroy call. The object begins with the C struct
/// that the program sees.
///
/// A handle is `Copy`, so it gives only shared access. Fields that change are cells, atomics or a
/// [`CStruct`](crate::c_struct::CStruct). Two things are not checked by the compiler, since C holds the handles too:
///
/// - Lifetime. Every function that frees its argument is `unsafe`, and an object refuses to be destroyed while
///   another points to it.
/// - Threads. A handle is neither `Send` nor `Sync`, but the program may pass one in on any thread. Cells are
///   therefore used only under the NIC's lock, or by the one thread that is polling the CQ or setting up the id.
#[repr(transparent)]
pub struct Handle<T>(NonNull<T>);

impl<T> Handle<T> {
    pub fn new(object: T) -> Self {
        Self(NonNull::from(Box::leak(Box::new(object))))
    }

    /// # Safety
    /// `pointer` is null, or came from [`Self::as_c`] on a live object of this type.
    pub unsafe fn from_c<C>(pointer: *mut C) -> Option<Self> {
        NonNull::new(pointer.cast()).map(Self)
    }

    pub fn as_c<C>(self) -> *mut C {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// No copy of the handle is used afterwards.
    pub unsafe fn free(self) {
        // SAFETY: `new` made the box, and the caller gives it up.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub fn as_c_or_null<T, C>(handle: Option<Handle<T>>) -> *mut C {
    handle.map_or(std::ptr::null_mut(), Handle::as_c)
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the object lives until `free`, whose caller promises that no handle is used again. No `&mut` to it
        // is ever made.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

/// Makes an entry for a C table of function pointers from a function that takes handles and references.
macro_rules! entry {
    ($function:expr) => {{
        let address = $function as *const ();
        // SAFETY: handles and references are passed exactly as the pointers that they stand for.
        #[allow(clippy::missing_transmute_annotations)]
        Some(unsafe { std::mem::transmute(address) })
    }};
}
pub(crate) use entry;
