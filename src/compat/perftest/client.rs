//! The end that names a host. It makes a run for each row, and works out what both ends print.

use super::StandIn;
use super::exports::RunExports;
use super::line::CommandLine;
use super::notes::Entry;
use super::outbox::Outbox;
use super::pairing::{Introduction, Pairing};
use super::results::EndResults;
use super::text::Printout;
use crate::error::{ErrorKind, Result};
use crate::peer::{Client, ConnectedQp, Destination, Observer};
use crate::plan::{Connect, Side};
use crate::report::Outputs;
use crate::trace::{RunInfo, Trace};

/// Prints the client's banner when the first run is connected.
struct BannerObserver<'a> {
    results: &'a EndResults,
    printout: &'a mut Printout,
    qps: Vec<ConnectedQp>,
    printed: Result<()>,
}

impl Observer for BannerObserver<'_> {
    fn connected(&mut self, info: &RunInfo, qps: &mut dyn Iterator<Item = ConnectedQp>) {
        self.qps = qps.collect();
        self.printed = self
            .results
            .print_start(info, &self.qps, &mut |entry| self.printout.add(entry));
    }
}

struct ClientTest<'a, 'b> {
    end: &'a StandIn,
    client: Client,
    pairing: Pairing,
    own: EndResults,
    server: EndResults,
    printout: &'a mut Printout,
    exports: &'a mut RunExports<'b>,
}

fn client_for(end: &StandIn, server: &str, connect: Connect) -> Client {
    Client {
        destination: Destination::Host {
            name: server.to_owned(),
            port: end.line.port,
        },
        local: end.port.choice(&end.line, connect),
        peer_device: None,
        host: end.host.clone(),
        interrupt: end.interrupt.clone(),
    }
}

/// A `cqtrace serve` follows the client's line, with its buffers in host memory.
fn as_plain_server(own: &Introduction) -> Introduction {
    let line = CommandLine {
        gpu: None,
        uses_huge_pages: false,
        ..own.line.clone()
    };
    Introduction {
        line,
        ..own.clone()
    }
}

/// Says where a run did not do what this end's line asked.
fn deviations(line: &CommandLine, side: Side, info: &RunInfo) -> Vec<Entry> {
    let Some(own) = info.end(side) else {
        return Vec::new();
    };
    let mut remarks = Vec::new();
    if line
        .device
        .as_ref()
        .is_some_and(|asked| *asked != own.device)
    {
        remarks.push(format!(
            "rdma_cm took {} from the address, instead of -d's device",
            own.device
        ));
    }
    if let Some(other) = own
        .gpu_registration
        .as_ref()
        .filter(|it| line.wants_dmabuf && *it != "dma-buf")
    {
        remarks.push(format!(
            "dma-buf did not work, so the GPU's buffers were registered with {other}"
        ));
    }
    remarks.into_iter().map(Entry::Remark).collect()
}

impl ClientTest<'_, '_> {
    /// The first run also gives both banners.
    fn measure(&mut self, size: u32, is_first: bool, outbox: &mut Outbox) -> Result<Trace> {
        let request = self.pairing.request(size, self.end.additions.timeout);
        if !is_first {
            return self.client.run(&request, &mut ());
        }
        let mut observer = BannerObserver {
            results: &self.own,
            printout: self.printout,
            qps: Vec::new(),
            printed: Ok(()),
        };
        let trace = self.client.run(&request, &mut observer)?;
        let BannerObserver { qps, printed, .. } = observer;
        printed?;
        if trace.error.is_none() {
            let info = &trace.info;
            self.server
                .print_start(info, &qps, &mut |entry| outbox.add(entry))?;
            deviations(&self.own.line, Side::Client, info)
                .into_iter()
                .try_for_each(|entry| self.printout.add(entry))?;
            deviations(&self.server.line, Side::Server, info)
                .into_iter()
                .try_for_each(|entry| outbox.add(entry))?;
        }
        Ok(trace)
    }

    fn export(&mut self, trace: &Trace, outputs: Outputs) -> Result<()> {
        let lines = self.exports.write(trace, outputs);
        lines
            .iter()
            .try_for_each(|text| self.printout.add(self.own.remark(&trace.info, text)))
    }

    fn run_rows(&mut self, outbox: &mut Outbox, mut first_outputs: Option<Outputs>) -> Result<()> {
        let (sizes, line) = (self.pairing.sizes()?, self.own.line.clone());
        let rows = if line.is_endless {
            usize::MAX
        } else {
            sizes.len()
        };
        for (row, &size) in sizes.iter().cycle().take(rows).enumerate() {
            let outputs = match first_outputs.take() {
                Some(outputs) => outputs,
                None => outbox.keep_alive(|_| self.exports.open(line.all_sizes.then_some(size)))?,
            };
            let trace = self.measure(size, row == 0, outbox)?;
            if let Some(error) = &trace.error {
                // Stopping an endless test leaves the files of its last complete row.
                if !(line.is_endless && row > 0 && error.kind() == ErrorKind::Interrupted) {
                    self.export(&trace, outputs)?;
                }
                return Err(error.clone());
            }
            outbox.keep_alive(|outbox| {
                let is_last = row + 1 == rows;
                let mut printed = self
                    .own
                    .print_row(&trace, is_last, &mut |entry| self.printout.add(entry));
                if printed.is_ok() && outbox.is_read() {
                    printed = self
                        .server
                        .print_row(&trace, is_last, &mut |entry| outbox.add(entry))
                        .and_then(|()| outbox.flush());
                }
                printed.and(self.export(&trace, outputs))
            })?;
        }
        Ok(())
    }
}

pub fn run(end: &StandIn, server: &str) -> Result<()> {
    let mut exports = RunExports::new(&end.additions);
    // A wrong path shows before the server's one test is used up.
    let first_outputs = exports.open(end.line.all_sizes.then_some(2))?;
    let mut printout = Printout::open(&end.line, end.additions.paths.takes_stdout())?;

    let own = end.introduction();
    let greeter = client_for(end, server, end.line.connect());
    let (mut outbox, theirs) = Outbox::open(greeter, own.clone(), end.additions.timeout)?;
    let theirs = theirs.unwrap_or_else(|| as_plain_server(&own));
    let outcome = Pairing::new(own, theirs).and_then(|pairing| {
        let [own, of_server] = [Side::Client, Side::Server].map(|side| EndResults {
            line: pairing.as_seen_by(side),
            side,
        });
        printout.follow(own.line.clone());
        if let Some(text) = pairing.overruled(Side::Client) {
            printout.add(Entry::Remark(text))?;
        }
        let is_for_first_run = own.line.all_sizes == end.line.all_sizes;
        let mut test = ClientTest {
            end,
            client: client_for(end, server, pairing.connect()),
            pairing,
            own,
            server: of_server,
            printout: &mut printout,
            exports: &mut exports,
        };
        test.run_rows(&mut outbox, is_for_first_run.then_some(first_outputs))
    });
    printout
        .close(outbox.close(outcome))
        .and(exports.into_outcome())
}
