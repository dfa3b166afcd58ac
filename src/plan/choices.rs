//! The workload's named choices. Each is spelled the same in flags, files and on the wire.

use crate::choice::choice;

choice! {
    Side {
        Client = "client",
        Server = "server",
    }
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

choice! {
    Direction {
        Tx = "tx",
        Rx = "rx",
    }
}

choice! {
    Pattern {
        /// Both ends send at once
        Exchange = "exchange",
        /// The client sends to the server
        Stream = "stream",
        /// One message at a time, each answered: the idle latency
        Pingpong = "pingpong",
    }
}

choice! {
    Timestamps {
        /// The NIC's where they can be trusted, otherwise the host's
        Auto = "auto",
        /// The NIC's free-running counter
        Nic = "nic",
        /// The NIC's real-time clock
        Wallclock = "wallclock",
        /// The CPU's counter only
        Host = "host",
        /// No times for messages, only counts and throughput
        Off = "off",
    }
}

choice! {
    CqSharing {
        /// One send and one receive CQ for each thread
        Shared = "shared",
        /// A pair for each connection
        PerConnection = "per-connection",
    }
}

choice! {
    Wait {
        /// Spin on the CQs
        Poll = "poll",
        /// Sleep on a completion channel
        Event = "event",
    }
}

choice! {
    RelaxedOrdering {
        On = "on",
        Off = "off",
    }
}

choice! {
    Connect {
        /// rdma_cm finds the path and connects the QPs
        Cm = "cm",
        /// Through `serve --tcp`, at any of its addresses; the QPs are connected by hand
        Tcp = "tcp",
    }
}

choice! {
    Datapath {
        /// Through libibverbs, with ibv_wr_* where the device has that
        Verbs = "verbs",
        /// Through libibverbs, always with ibv_post_send
        PostSend = "post-send",
        /// Write WQEs and read CQEs directly, on ConnectX; no NIC has run it yet
        Mlx5 = "mlx5",
    }
}

choice! {
    Arrivals {
        Fixed = "fixed",
        Poisson = "poisson",
    }
}

choice! {
    /// A field of a CQE. Its CSV column is `wc_` followed by the name, with underscores.
    WcField {
        Opcode = "opcode",
        Flags = "flags",
        Imm = "imm",
        QpNum = "qp-num",
        SrcQp = "src-qp",
        Slid = "slid",
        Sl = "sl",
        DlidPathBits = "dlid-path-bits",
        PkeyIndex = "pkey-index",
        Cvlan = "cvlan",
        FlowTag = "flow-tag",
        Tag = "tag",
        VendorErr = "vendor-err",
    }
}
