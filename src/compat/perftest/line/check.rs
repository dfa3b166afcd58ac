//! The combinations of options that perftest refuses, and those that it changes or ignores.

use super::{CommandLine, OnlyFigure, RateLimiter, RateUnit};
use crate::compat::perftest::program::ProgramVerb;
use crate::error::{Error, Result};
use crate::plan::{ATOMIC_BYTES, Op};

fn refuse_if(is_wrong: bool, problem: &str, remedy: &str) -> Result<()> {
    if is_wrong {
        Err(Error::usage(problem).help(remedy))
    } else {
        Ok(())
    }
}

impl CommandLine {
    pub fn check(&mut self) -> Result<()> {
        // As in perftest, an endless run has one size.
        self.all_sizes &= !self.is_endless;
        self.check_workload()?;
        self.check_queues()?;
        self.check_timing()?;
        self.check_rate()?;
        self.check_host()?;
        self.note_what_is_ignored();
        Ok(())
    }

    fn check_workload(&self) -> Result<()> {
        let verb = self.program.verb;
        refuse_if(
            self.transport.is_datagram() && verb != ProgramVerb::Send,
            "-c UD carries only sends",
            "use ib_send_bw or ib_send_lat, or -c RC",
        )?;
        refuse_if(
            verb == ProgramVerb::Atomic && (self.all_sizes || self.size() != ATOMIC_BYTES),
            "an atomic always moves 8 bytes",
            "leave out -s and -a",
        )?;
        let is_latency = self.only_figure == Some(OnlyFigure::Latency);
        refuse_if(
            self.only_figure.is_some() && is_latency == self.program.is_bandwidth(),
            "--output names a figure that this program does not measure",
            "a bandwidth test has bandwidth and message_rate, and a latency test has latency",
        )?;
        refuse_if(
            self.tos.is_some() && !self.has_cm_qps,
            "-T sets the type of service only with -R",
            "add -R, or use --tclass",
        )
    }

    fn check_queues(&self) -> Result<()> {
        refuse_if(
            !self.program.is_bandwidth() && (self.qps > 1 || self.post_list > 1),
            "a latency test has one QP, and posts one message at a time",
            "leave out -q and -l",
        )?;
        refuse_if(
            self.program.fetches() && self.rx_depth.is_some_and(|depth| depth > 1),
            "reads and atomics post no receives",
            "leave out -r",
        )?;
        refuse_if(
            self.iterations()
                .is_some_and(|count| !count.is_multiple_of(self.post_list.into())),
            "the number of iterations is not a multiple of the post list's length",
            "change -n or -l",
        )?;
        refuse_if(
            self.post_list > 1 && !self.post_list.is_multiple_of(self.cq_moderation()),
            "the post list's length is not a multiple of the CQ moderation",
            "change -l or -Q",
        )?;
        refuse_if(
            self.uses_events && self.op == Op::Write,
            "-e is not available for plain writes",
            "leave out -e, or add --write_with_imm",
        )?;
        refuse_if(
            self.comp_vector.is_some() && !self.uses_events,
            "-X chooses the vector of -e's interrupts",
            "add -e, or leave out -X",
        )
    }

    fn check_timing(&self) -> Result<()> {
        let Some(duration) = self.duration() else {
            return Ok(());
        };
        refuse_if(
            self.all_sizes,
            "-D cannot be combined with -a",
            "use -n, or run each size with -s",
        )?;
        refuse_if(
            self.uses_events,
            "a timed run cannot use -e",
            "use -n, or leave out -e",
        )?;
        refuse_if(
            duration <= self.margin().saturating_mul(2),
            "the two margins leave nothing of the duration",
            "raise -D above twice -f",
        )
    }

    fn check_rate(&self) -> Result<()> {
        let Some(rate) = self.rate_limit else {
            return refuse_if(
                self.burst > 0,
                "--burst_size needs a rate",
                "add --rate_limit",
            );
        };
        refuse_if(
            rate == 0.0,
            "--rate_limit cannot be 0",
            "leave it out for no limit",
        )?;
        refuse_if(
            !self.program.is_bandwidth(),
            "--rate_limit is only for the bandwidth tests",
            "for latency at a set load, use `cqtrace run --rate`",
        )?;
        refuse_if(
            self.rate_limiter == RateLimiter::Hardware && self.rate_unit == RateUnit::Messages,
            "--rate_units p needs the software limiter",
            "add --rate_limit_type SW",
        )?;
        refuse_if(
            self.post_list > 1,
            "cqtrace does not pace post lists",
            "leave out -l; --burst_size sends messages together",
        )
    }

    fn check_host(&self) -> Result<()> {
        refuse_if(
            self.wants_dmabuf && self.gpu.is_none(),
            "dma-buf is asked for, but no GPU",
            "add --use_cuda or --use_rocm",
        )?;
        refuse_if(
            self.gpu.is_some() && !self.program.is_bandwidth() && self.op == Op::Write,
            "ib_write_lat polls its buffer, which the CPU cannot do in a GPU's memory",
            "add --write_with_imm at both ends",
        )?;
        let largest = if self.all_sizes {
            u32::MAX
        } else {
            self.size()
        };
        refuse_if(
            self.gpu.is_some() && self.inline.is_some_and(|inline| largest <= inline),
            "the CPU cannot copy inline data from a GPU's memory",
            "leave out -I",
        )
    }

    fn note_what_is_ignored(&mut self) {
        if !matches!(self.mtu, 0 | 256 | 512 | 1024 | 2048 | 4096) {
            self.mtu = 0;
            self.remarks
                .push("-m is not an RDMA MTU, so the port's is used".to_owned());
        }
        let ignored: Vec<&str> = self.path_options().filter(|_| self.has_cm_qps).collect();
        if !ignored.is_empty() {
            let ignored = ignored.join(", ");
            self.remarks.push(format!(
                "with -R, rdma_cm chooses the path, as in perftest. Ignored: {ignored}"
            ));
        }
        if self.wants_cpu_load && !self.reports_cpu_load() {
            self.remarks
                .push("--cpu_util is ignored without -D".to_owned());
        }
        if self.rate_limit.is_some() && self.rate_limiter == RateLimiter::Hardware {
            self.remarks.push(
                "the CPU paces each QP to --rate_limit, where perftest asks the NIC to".to_owned(),
            );
        }
    }
}
