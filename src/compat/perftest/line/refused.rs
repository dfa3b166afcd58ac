//! perftest's options that cqtrace lacks. They are listed so that each is refused by name, and so
//! that an abbreviation is ambiguous here exactly where it is in perftest.

/// A feature, and its options: each is `name`, or `letter/name`.
pub const REFUSED: &[(&str, &str)] = &[
    (
        "raw Ethernet",
        "B/source_mac E/dest_mac J/dest_ip K/dest_port k/source_port Y/ethertype Z/server P/client \
         v/mac_fwd G/use_rss L/hop_limit remote_mac local_mac remote_ip local_ip remote_port \
         local_port tcp raw_ipv6 promiscuous sniffer raw_mcast flows flows_burst reply_every \
         vlan_en vlan_pcp typical_pkt_size",
    ),
    ("multicast", "g/mcg M/MGID connectionless"),
    ("dual-port mode", "O/dualport report-per-port"),
    ("times in CPU cycles", "C/report-cycles"),
    (
        "list of counters beside the table (--json has those that moved)",
        "W/report-counters",
    ),
    ("way to override what the port reports", "force-link dlid"),
    ("DC transport", "log_dci_streams log_active_dci_streams"),
    ("SRD transport", "unsolicited_write"),
    (
        "encryption or signature offload",
        "aes_xts encrypt_on_tx sig_before aes_block_size kek_path credentials_path \
         data_enc_keys_number data_enc_key_app_path sig_offload",
    ),
    (
        "buffers in that kind of memory",
        "use_musa use_musa_bus_id use_musa_dmabuf use_musa_pcie_mapping use_neuron \
         use_neuron_dmabuf use_hl use_mlu use_mlu_dmabuf use_opencl opencl_platform_id \
         use_ib_dm_dmabuf mmap mmap-offset use-null-mr",
    ),
    ("data direct", "use_data_direct use_cuda_pcie_mapping"),
    ("on-demand paging", "odp gpu_touch"),
    ("TLP processing hints", "tph_mem cpu_id ph"),
    ("out-of-order placement", "use_ooo"),
    ("choice of congestion control", "congest_type"),
    ("payload from a file", "payload_file_path"),
    (
        "validation in this mode (`cqtrace run --verify` checks every payload)",
        "data_validation data_validation_debug",
    ),
    (
        "choice of NUMA node (--pin_cores chooses the core)",
        "numa_node disable_numa",
    ),
];
