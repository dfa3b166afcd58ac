//! What a server lets its clients take, and the account of what they have taken.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::control::Deadline;
use crate::error::{Error, Result};
use crate::os::MemoryCgroup;
use crate::plan::Plan;
use crate::trace::Quota;
use crate::units::{format_duration, format_size};

/// Added to `--max-time`, so that a run of exactly that length can send what was due and see it complete.
const TIME_TO_DRAIN: Duration = Duration::from_secs(2);

/// All but the time are totals over the clients being served.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub clients: u64,
    pub connections: u64,
    /// Buffers, queues and records. Buffers count wherever they are.
    pub memory: u64,
    pub spool: u64,
    pub time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let memory = nix::sys::sysinfo::sysinfo().map_or(8 << 30, |host| host.ram_total() / 2);
        Self {
            clients: 64,
            connections: 65_536,
            memory,
            spool: 256 << 30,
            time: Duration::from_secs(7 * 24 * 3600),
        }
    }
}

impl Limits {
    /// For an end whose plan is its own user's: only the host's memory is a limit.
    pub fn none() -> Self {
        let memory = 2 * Self::default().memory;
        Self {
            clients: u64::MAX,
            connections: u64::MAX,
            memory,
            spool: u64::MAX,
            time: Duration::from_secs(u32::MAX.into()),
        }
    }

    /// The deadline for a set-up, or for moving messages, that starts now.
    pub fn deadline(&self) -> Option<Deadline> {
        let at = Instant::now().checked_add(self.time.checked_add(TIME_TO_DRAIN)?)?;
        Some(Deadline {
            at,
            error: self.out_of_time(),
        })
    }

    fn out_of_time(&self) -> Error {
        Error::unsupported(format!(
            "a run may last {} (--max-time)",
            format_duration(self.time)
        ))
        .help("shorten the run, or raise that limit on `cqtrace serve`")
    }
}

/// What one run needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResourceNeeds {
    pub connections: u64,
    pub memory: u64,
    /// The part of `memory` that is in a GPU or in huge pages, which a cgroup's memory limit leaves out.
    pub outside_cgroup: u64,
    pub spool: u64,
}

impl ResourceNeeds {
    fn in_cgroup(&self) -> u64 {
        self.memory - self.outside_cgroup
    }
}

/// The memory that a run could still reserve, and who else is using any.
#[derive(Clone, Copy, Debug)]
pub struct MemoryShare {
    pub available: u64,
    pub taken_by_others: u64,
    /// Including this run.
    pub runs: u64,
}

/// The most other clients at once while a run was measuring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OtherClients {
    pub measuring: u32,
    /// This also counts those that were setting up or fetching their records, since that uses the link and the cores too.
    pub connected: u32,
}

type Accounts = HashMap<u64, Account>;

#[derive(Default)]
struct Account {
    needs: ResourceNeeds,
    /// Whether its memory has been allocated, and so shows in the cgroup's usage.
    has_allocated: bool,
    is_measuring: bool,
    others: OtherClients,
}

#[derive(Clone)]
pub struct Ledger {
    pub limits: Limits,
    accounts: Arc<Mutex<Accounts>>,
}

/// A run's place in the ledger, given up when dropped.
pub struct Reservation {
    pub ledger: Ledger,
    run: u64,
}

impl Ledger {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            accounts: Arc::default(),
        }
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn admit(&self, run: u64) -> Result<Reservation> {
        let mut accounts = self.accounts();
        if accounts.len() as u64 >= self.limits.clients {
            return Err(Error::unsupported(format!(
                "the server is full, with {} clients (--max-clients)",
                accounts.len()
            ))
            .help("wait, or raise that limit on `cqtrace serve`"));
        }
        if accounts.contains_key(&run) {
            return Err(Error::failed("another run has the same id").help("run again"));
        }
        accounts.insert(run, Account::default());
        count_other_clients(&mut accounts);
        Ok(Reservation {
            ledger: self.clone(),
            run,
        })
    }
}

impl Reservation {
    /// The tightest cgroup, less what other runs have reserved and have yet to allocate.
    fn cgroup(&self, accounts: &Accounts) -> Option<MemoryCgroup> {
        let pending = accounts
            .iter()
            .filter(|&(&run, account)| run != self.run && !account.has_allocated);
        let pending_bytes = pending.map(|(_, account)| account.needs.in_cgroup()).sum();
        let mut cgroup = MemoryCgroup::tightest()?;
        cgroup.available = cgroup.available.saturating_sub(pending_bytes);
        Some(cgroup)
    }

    pub fn memory_share(&self) -> MemoryShare {
        let accounts = self.ledger.accounts();
        let taken_by_others = taken_by_others(&accounts, self.run, |needs| needs.memory);
        let in_cgroup = self
            .cgroup(&accounts)
            .map_or(u64::MAX, |cgroup| cgroup.available);
        let available = self
            .ledger
            .limits
            .memory
            .saturating_sub(taken_by_others)
            .min(in_cgroup);
        MemoryShare {
            available,
            taken_by_others,
            runs: accounts.len() as u64,
        }
    }

    /// Takes all that the plan needs, or nothing.
    pub fn reserve(&self, plan: &Plan, needs: ResourceNeeds) -> Result<()> {
        let limits = &self.ledger.limits;
        let mut accounts = self.ledger.accounts();
        let paced_seconds = plan
            .count
            .zip(plan.rate)
            .map_or(0.0, |(count, rate)| count as f64 / rate);
        // A watch has no end of its own. It is stopped at the limit, and connects again.
        let duration = plan.duration().filter(|_| !plan.watch).unwrap_or_default();
        if duration > limits.time || paced_seconds > limits.time.as_secs_f64() {
            return Err(limits.out_of_time());
        }
        let check = |of: fn(&ResourceNeeds) -> u64,
                     limit: u64,
                     show: fn(u64) -> String,
                     what: &str,
                     remedy: &str| {
            let taken = taken_by_others(&accounts, self.run, of);
            if of(&needs) <= limit.saturating_sub(taken) {
                return Ok(());
            }
            let by_others = others_share(taken, show);
            let shortage = format!(
                "the plan needs {} {what}, and the limit is {}{by_others}",
                show(of(&needs)),
                show(limit)
            );
            Err(Error::unsupported(shortage).help(remedy))
        };
        let fewer = "use fewer --connections, or raise --max-connections on `cqtrace serve`";
        check(
            |needs| needs.connections,
            limits.connections,
            |count| count.to_string(),
            "connections",
            fewer,
        )?;
        let smaller =
            "lower --connections, --depth or --size; a server's limit is its --max-memory";
        check(
            |needs| needs.memory,
            limits.memory,
            format_size,
            "of memory",
            smaller,
        )?;
        if let Some(cgroup) = self.cgroup(&accounts) {
            cgroup.check(needs.in_cgroup())?;
        }
        let sampled = "keep fewer records with --sample, or raise --max-spool on `cqtrace serve`";
        check(
            |needs| needs.spool,
            limits.spool,
            format_size,
            "of spool",
            sampled,
        )?;
        accounts
            .get_mut(&self.run)
            .expect("a reservation has its account")
            .needs = needs;
        Ok(())
    }

    /// Lets the run's spool outgrow what it reserved, by taking what no other run has.
    pub fn spool_quota(&self) -> Quota {
        let ledger = self.ledger.clone();
        let run = self.run;
        Box::new(move |bytes| {
            let limit = ledger.limits.spool;
            let mut accounts = ledger.accounts();
            let taken = taken_by_others(&accounts, run, |needs| needs.spool);
            if bytes > limit.saturating_sub(taken) {
                let limit = format_size(limit);
                let by_others = others_share(taken, format_size);
                return Err(io::Error::other(format!(
                    "they have reached the limit of {limit} (--max-spool){by_others}"
                )));
            }
            accounts
                .entry(run)
                .and_modify(|own| own.needs.spool = own.needs.spool.max(bytes));
            Ok(())
        })
    }

    pub fn set_measuring(&self, is_measuring: bool) -> OtherClients {
        let mut accounts = self.ledger.accounts();
        let account = accounts
            .get_mut(&self.run)
            .expect("a reservation has its account");
        account.is_measuring = is_measuring;
        account.has_allocated = true;
        count_other_clients(&mut accounts);
        accounts[&self.run].others
    }
}

fn taken_by_others(accounts: &Accounts, own: u64, of: fn(&ResourceNeeds) -> u64) -> u64 {
    accounts
        .iter()
        .filter(|&(&run, _)| run != own)
        .map(|(_, other)| of(&other.needs))
        .sum()
}

fn others_share(taken: u64, show: fn(u64) -> String) -> String {
    if taken > 0 {
        format!(", of which other clients have {}", show(taken))
    } else {
        String::new()
    }
}

fn count_other_clients(accounts: &mut Accounts) {
    let connected = accounts.len();
    let measuring = accounts
        .values()
        .filter(|account| account.is_measuring)
        .count();
    for Account { others, .. } in accounts.values_mut().filter(|account| account.is_measuring) {
        others.connected = others.connected.max(connected as u32 - 1);
        others.measuring = others.measuring.max(measuring as u32 - 1);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.ledger.accounts().remove(&self.run);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_shared_and_given_back() {
        let ledger = Ledger::new(Limits {
            clients: 2,
            connections: 10,
            ..Limits::default()
        });
        let reserve = |reservation: &Reservation, connections| {
            reservation.reserve(
                &Plan::default(),
                ResourceNeeds {
                    connections,
                    ..ResourceNeeds::default()
                },
            )
        };
        let (first, second) = (ledger.admit(1).unwrap(), ledger.admit(2).unwrap());
        assert!(ledger.admit(3).is_err());
        assert_eq!(reserve(&first, 7), Ok(()));
        assert_eq!(
            reserve(&second, 4).unwrap_err().message(),
            "the plan needs 4 connections, and the limit is 10, of which other clients have 7"
        );
        drop(first);
        assert_eq!(reserve(&second, 10), Ok(()));
    }

    #[test]
    fn spools_that_grow_share_one_limit() {
        let ledger = Ledger::new(Limits {
            spool: 1000,
            ..Limits::default()
        });
        let (first, second) = (ledger.admit(1).unwrap(), ledger.admit(2).unwrap());
        let (grow_first, grow_second) = (first.spool_quota(), second.spool_quota());
        assert!(grow_first(600).is_ok() && grow_second(400).is_ok());
        assert_eq!(
            grow_second(401).unwrap_err().to_string(),
            "they have reached the limit of 1000 B (--max-spool), of which other clients have 600 B"
        );
        assert!(
            ledger
                .admit(3)
                .unwrap()
                .reserve(
                    &Plan::default(),
                    ResourceNeeds {
                        spool: 1,
                        ..ResourceNeeds::default()
                    }
                )
                .is_err()
        );
        drop(first);
        assert!(grow_second(1000).is_ok() && grow_second(1001).is_err());
    }

    #[test]
    fn a_client_that_only_connected_meanwhile_is_company_too() {
        let ledger = Ledger::new(Limits::default());
        drop(ledger.admit(1));
        let run = ledger.admit(2).unwrap();
        assert_eq!(run.set_measuring(true), OtherClients::default());
        drop(ledger.admit(3));
        assert_eq!(
            run.set_measuring(false),
            OtherClients {
                measuring: 0,
                connected: 1
            }
        );
    }
}
