//! The GPU drivers' C interfaces. They are loaded at run time, so building needs no toolkit.
//!
//! `scripts/check-gpu-headers` compares each function and constant here with the vendors' headers.
#![allow(nonstandard_style)]

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// Why a driver's library cannot be used. Each variant holds the dynamic loader's words.
#[derive(Clone, Debug)]
pub enum LoadFailure {
    NotInstalled(String),
    LacksFunction(String),
}

/// Opens the first of these that loads. It is never unloaded, since a driver keeps threads of its own.
fn open_first(names: &[&str]) -> Result<&'static Library, LoadFailure> {
    let mut errors = Vec::new();
    for &name in names {
        // SAFETY: the drivers' initialisers have no preconditions.
        match unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => return Ok(Box::leak(Box::new(library))),
            Err(error) => errors.push((name, error.to_string())),
        }
    }
    // An error about a dependency or a symbol says more than one about a name that does not exist.
    errors.sort_by_key(|(name, error)| error.starts_with(&format!("{name}: cannot open")));
    Err(LoadFailure::NotInstalled(errors.swap_remove(0).1))
}

/// Declares a struct of a library's functions, and `get`, which loads it once.
macro_rules! function_table {
    (
        $table:ident from $names:expr;
        required { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* }
        optional { $(fn $newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl $table {
            pub fn get() -> Result<&'static Self, super::LoadFailure> {
                static TABLE: std::sync::OnceLock<Result<$table, super::LoadFailure>> =
                    std::sync::OnceLock::new();
                let load = || {
                    let library = super::open_first(&$names)?;
                    let lacks = |error: libloading::Error| {
                        super::LoadFailure::LacksFunction(error.to_string())
                    };
                    // SAFETY: the signatures are those of the vendor's header, and the library stays loaded.
                    unsafe {
                        Ok(Self {
                            $($name: *library.get(stringify!($name).as_bytes()).map_err(lacks)?,)*
                            $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|found| *found),)*
                        })
                    }
                };
                TABLE.get_or_init(load).as_ref().map_err(Clone::clone)
            }
        }
    };
}

pub mod cuda;
pub mod rocm;
