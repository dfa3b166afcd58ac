//! A random run, and the cause to plant in it.

use std::time::Duration;

use fastrand::Rng;

use crate::support::TestBed;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plant {
    Frozen,
    BusyCore,
    SlowReceiver,
    Delay,
    RcLoss,
    UdLoss,
    Pause,
    Nothing,
}

impl Plant {
    /// Soft-RoCE has no pause counters.
    pub fn all_on(bed: TestBed) -> Vec<Self> {
        use Plant::*;
        let mut all = vec![
            Frozen,
            BusyCore,
            SlowReceiver,
            Delay,
            RcLoss,
            UdLoss,
            Nothing,
        ];
        all.extend((bed == TestBed::Emulator).then_some(Pause));
        all
    }

    pub fn expected_cause(self) -> &'static str {
        match self {
            Self::Frozen | Self::BusyCore | Self::Nothing => "host-stall",
            Self::SlowReceiver => "receiver-behind",
            Self::Delay => "network-delay",
            Self::RcLoss => "retransmission",
            Self::UdLoss => "loss",
            Self::Pause => "congestion",
        }
    }
}

#[derive(Debug)]
pub struct Case {
    pub seed: u64,
    pub plant: Plant,
    /// The end at which it is planted.
    pub side: &'static str,
    /// The flags of `cqtrace run`.
    pub flags: String,
    /// From when the polling starts.
    pub after: Duration,
    pub length: Duration,
    /// What a slow receiver spends on each receive.
    pub receive_cost: Duration,
    /// For a busy core, several ordinary threads instead of one real-time thread. For loss in the
    /// lab, a share of the packets instead of all.
    pub is_partial: bool,
}

impl Case {
    pub fn new(bed: TestBed, plant: Plant, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let is_emulated = bed == TestBed::Emulator;
        let mut pick = |choices: &[&'static str]| *random.choice(choices).unwrap();
        let side = pick(&["client", "server"]);
        let wait = pick(&["poll", "event"]);
        // A cause needs messages to act on: a stream's server sends none, and its client receives
        // none. A ping-pong has one at a time, so its receiver cannot fall behind.
        let pattern = pick(match (plant, side) {
            (Plant::SlowReceiver, "client") => &["exchange"],
            (Plant::SlowReceiver, _) => &["exchange", "stream"],
            (Plant::RcLoss | Plant::UdLoss | Plant::Pause, "server") => &["exchange", "pingpong"],
            _ => &["exchange", "stream", "pingpong"],
        });
        let transport = pick(match plant {
            Plant::UdLoss => &["--transport ud"],
            Plant::RcLoss => &["--ack-timeout 14"],
            _ => &["", "", "--op write-imm", "--transport ud"],
        });
        let size = pick(&["8", "100", "1000"]);
        let timestamps = pick(&["auto", "auto", "host"]);

        let connections: u32 = random.u32(1..=if is_emulated { 4 } else { 2 });
        // All connections together, in messages a second. A round trip in QEMU takes up to 4 ms.
        let rate: u32 = random.u32(match pattern {
            _ if is_emulated => 4000..20_000,
            "pingpong" => 50..150,
            _ => 100..300,
        });
        let pace = match random.u8(..3) {
            0 if plant != Plant::SlowReceiver || is_emulated => String::new(),
            _ => format!("--rate {}", rate / connections),
        };
        let millis = |emulated, in_lab, random: &mut Rng| {
            Duration::from_millis(random.u64(if is_emulated { emulated } else { in_lab }))
        };
        let after = millis(100..500, 500..1200, &mut random);
        let mut length = millis(60..400, 200..400, &mut random);
        if plant == Plant::SlowReceiver {
            length *= if is_emulated { 2 } else { 3 };
        }
        // Most of the run is undisturbed, so that its median is the usual time.
        let duration = (after + 3 * length + millis(200..400, 600..1000, &mut random)).as_millis();
        let queues = match pattern {
            "pingpong" => "",
            _ if is_emulated => "--depth 32 --rx-depth 64",
            _ => "--depth 8 --rx-depth 16 --poll-batch 4",
        };
        Self {
            seed,
            plant,
            side,
            flags: format!(
                "--pattern {pattern} --wait {wait} -c {connections} -S {size} {transport} {pace} \
                 {queues} --timestamps {timestamps} --duration {duration}ms --timeout 30s"
            ),
            after,
            length,
            receive_cost: Duration::from_secs(3) / rate,
            // A thread that sleeps is woken ahead of ordinary ones, so they would not stall it.
            is_partial: random.bool() && (plant != Plant::BusyCore || wait == "poll"),
        }
    }
}
