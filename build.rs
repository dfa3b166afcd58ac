//! With the `bindgen` feature, generates the rdma-core bindings from the system's headers.
//! Without it the checked-in copies in `src/sys/generated` are used, and nothing runs here.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    #[cfg(feature = "bindgen")]
    generate::all();
}

#[cfg(feature = "bindgen")]
mod generate {
    use std::path::PathBuf;

    use bindgen::callbacks::{DeriveTrait, ImplementsTrait, ParseCallbacks};

    const HEADERS: &str = "#include <infiniband/verbs.h>\n\
                           #include <infiniband/tm_types.h>\n\
                           #include <infiniband/mlx5dv.h>\n\
                           #include <rdma/rdma_cma.h>\n";

    /// Types whose layout differs between architectures come from the libc crate.
    const FROM_LIBC: &str =
        "pthread_.*|__pthread.*|__atomic_wide_counter.*|sockaddr.*|in6?_addr.*|timespec|socklen_t";

    /// The exported functions that cqtrace calls. The rest of verbs.h is inline: see `sys::inline`.
    const FUNCTIONS: &str = "ibv_(get_device_list|free_device_list|open_device|close_device\
        |query_device|query_port|query_gid|query_pkey|(query|modify)_qp|(de)?alloc_pd|(de)?reg_mr\
        |(create|destroy)_(comp_channel|cq|qp|srq|ah)|create_ah_from_wc|get_cq_event|ack_cq_events\
        |(get|ack)_async_event)\
        |rdma_((create|destroy)_(event_channel|id|qp)|create_qp_ex|create_ep|migrate_id|set_option\
        |bind_addr|resolve_addr|resolve_route|listen|connect|accept|reject|disconnect\
        |get_cm_event|ack_cm_event|getaddrinfo|freeaddrinfo)";

    /// Each of these brings the rest of its enum.
    const MLX5_CONSTANTS: &str = "MLX5_(OPCODE_SEND|INLINE_SCATTER_32|CQE_SYNDROME_WR_FLUSH_ERR\
        |CQE_REQ|INVALID_LKEY|WQE_CTRL_CQ_UPDATE|INLINE_SEG|SND_DBR|SEND_WQE_BB)";

    /// Without this, a union that holds a libc type is not generated as a Rust union.
    #[derive(Debug)]
    struct LibcTypesAreCopy;

    impl ParseCallbacks for LibcTypesAreCopy {
        fn blocklisted_type_implements_trait(
            &self,
            _: &str,
            derive: DeriveTrait,
        ) -> Option<ImplementsTrait> {
            Some(match derive {
                DeriveTrait::Copy => ImplementsTrait::Yes,
                _ => ImplementsTrait::Manually,
            })
        }
    }

    pub fn all() {
        let types = builder()
            .allowlist_type(
                "(_compat_)?ibv_.*|rdma_.*|verbs_context|mlx5dv_obj(_type)?|mlx5_(err_cqe|cqe64)",
            )
            .allowlist_var("IBV_.*|RDMA_.*|RAI_.*")
            .allowlist_var(MLX5_CONSTANTS)
            .blocklist_type(FROM_LIBC)
            .parse_callbacks(Box::new(LibcTypesAreCopy))
            .ignore_functions();
        write(types, "types.rs");

        let functions = builder()
            .allowlist_function(FUNCTIONS)
            .allowlist_recursively(false)
            .dynamic_library_name("Functions")
            .dynamic_link_require_all(true)
            .wrap_unsafe_ops(true);
        write(functions, "functions.rs");
    }

    fn builder() -> bindgen::Builder {
        bindgen::builder()
            .header_contents("rdma.h", HEADERS)
            .formatter(bindgen::Formatter::Prettyplease)
            .rust_edition(bindgen::RustEdition::Edition2024)
            // Constants, because a driver may return a value that a Rust enum would lack.
            .default_enum_style(bindgen::EnumVariation::Consts)
            .prepend_enum_name(false)
            .derive_default(true)
            .derive_debug(false)
            .generate_comments(false)
            .layout_tests(false)
    }

    fn write(builder: bindgen::Builder, name: &str) {
        let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
        builder
            .generate()
            .expect("bindgen needs libclang-dev, libibverbs-dev and librdmacm-dev")
            .write_to_file(folder.join(name))
            .expect("OUT_DIR is writable");
    }
}
