//! Which plans a release can run. A server ignores keys that it does not know, so the client must refuse them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    Arrivals, Connect, CqSharing, Datapath, Memory, Op, Pattern, Plan, RelaxedOrdering, Timestamps,
    Transport, Wait, WcField,
};
use crate::error::{Error, Result};

/// What release 0.1.0 supports. Its server sends no list, so this one must never change.
const FIRST_RELEASE: &str = "\
    connections count duration_ns warmup size pattern transport op timestamps clocks_synced depth rx_depth inline \
    post_list signal_every poll_batch srq cq wait threads comp_vector rate arrivals seed tos ack_timeout timeout_ns \
    verify sample wc_fields tags outstanding_reads \
    pattern=exchange pattern=stream pattern=pingpong transport=rc transport=ud transport=xrc \
    op=send op=send-imm op=write op=write-imm op=read op=fetch-add op=cmp-swap op=tagged \
    timestamps=auto timestamps=nic timestamps=wallclock timestamps=host timestamps=off \
    cq=shared cq=per-connection wait=poll wait=event arrivals=fixed arrivals=poisson \
    wc_fields=opcode wc_fields=flags wc_fields=imm wc_fields=qp-num wc_fields=src-qp wc_fields=slid wc_fields=sl \
    wc_fields=dlid-path-bits wc_fields=pkey-index wc_fields=cvlan wc_fields=flow-tag wc_fields=tag \
    wc_fields=vendor-err";

/// The keys that a server may ignore, because each end records for itself whether it applied them.
const OPTIONAL_KEYS: [&str; 3] = ["relaxed_ordering", "udp_port", "common_udp_port"];

/// The entry for a combination of two values that release 0.1.0 has, but refuses together.
const WRITE_PINGPONG: &str = "write-pingpong";

/// A plan's keys, and `key=value` for each named value.
///
/// A key at its default needs no support, so a new key's default must mean what happened before the key existed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PlanSupport(BTreeSet<String>);

fn keys_of(plan: &Plan) -> Map<String, Value> {
    let Ok(Value::Object(keys)) = serde_json::to_value(plan) else {
        unreachable!("a plan is a JSON object")
    };
    keys
}

fn named_values<T: ToString>(key: &str, values: &[T]) -> Vec<String> {
    values
        .iter()
        .map(|value| format!("{key}={}", value.to_string()))
        .collect()
}

/// The names in a key's value: one for a choice, any number for a list, and none for a number.
/// A number after a colon, as in `cuda:1`, is not part of the name.
fn names_in(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
        Value::String(text) => text.split(':').take(1).collect(),
        _ => Vec::new(),
    }
}

impl PlanSupport {
    pub fn of_this_release() -> Self {
        let values = [
            named_values("pattern", Pattern::ALL),
            named_values("transport", Transport::ALL),
            named_values("op", Op::ALL),
            named_values("timestamps", Timestamps::ALL),
            named_values("cq", CqSharing::ALL),
            named_values("wait", Wait::ALL),
            named_values("arrivals", Arrivals::ALL),
            named_values("wc_fields", WcField::ALL),
            named_values("relaxed_ordering", RelaxedOrdering::ALL),
            named_values("datapath", Datapath::ALL),
            named_values("connect", Connect::ALL),
            named_values("memory", &Memory::KINDS),
            named_values("peer_memory", &Memory::KINDS),
            vec![WRITE_PINGPONG.to_owned()],
        ];
        Self(
            keys_of(&Plan::default())
                .into_iter()
                .map(|(key, _)| key)
                .chain(values.concat())
                .collect(),
        )
    }

    pub fn of_first_release() -> Self {
        Self(
            FIRST_RELEASE
                .split_whitespace()
                .map(str::to_owned)
                .collect(),
        )
    }

    /// Refuses a plan that a server with this support, of release `version`, would not run as it stands.
    pub fn check(&self, plan: &Plan, version: &str) -> Result<()> {
        let defaults = keys_of(&Plan::default());
        let mut missing = Vec::new();
        for (key, value) in keys_of(plan).iter().filter(|&(key, value)| {
            defaults[key] != *value && !OPTIONAL_KEYS.contains(&key.as_str())
        }) {
            let flag = match key.as_str() {
                "watch" => "`cqtrace watch`".to_owned(),
                "reports_loss" => "intervals on UD".to_owned(),
                _ => format!("--{}", key.trim_end_matches("_ns").replace('_', "-")),
            };
            if !self.0.contains(key) {
                missing.push(flag);
                continue;
            }
            let unknown = names_in(value)
                .into_iter()
                .filter(|name| !self.0.contains(&format!("{key}={name}")));
            missing.extend(unknown.map(|name| format!("{flag} {name}")));
        }
        if plan.polls_memory() && !self.0.contains(WRITE_PINGPONG) {
            missing.push("--pattern pingpong with --op write".to_owned());
        }
        if missing.is_empty() {
            return Ok(());
        }
        let flags = missing.join(" or ");
        Err(Error::unsupported(format!(
            "the server runs cqtrace {version}, which does not support {flags}"
        ))
        .help(format!(
            "upgrade it to {}, or run without that",
            env!("CARGO_PKG_VERSION")
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn without(entries: &[&str]) -> PlanSupport {
        let mut support = PlanSupport::of_this_release();
        for &entry in entries {
            assert!(support.0.remove(entry), "{entry}");
        }
        support
    }

    #[test]
    fn keys_and_values_that_the_server_lacks_are_refused_by_name() {
        let server = without(&["rx_depth", "duration_ns", "op=tagged", "wc_fields=sl"]);
        let plan = Plan {
            duration_ns: Some(1),
            op: Op::Tagged,
            rx_depth: 7,
            wc_fields: vec![WcField::Imm, WcField::Sl],
            ..Plan::default()
        };
        let error = server.check(&plan, "0.0.9").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_eq!(
            error.message(),
            "the server runs cqtrace 0.0.9, which does not support --duration or --op tagged or --rx-depth or --wc-fields sl"
        );
    }

    #[test]
    fn write_ping_pong_is_refused_by_name_against_the_first_release() {
        let plan = Plan {
            pattern: Pattern::Pingpong,
            op: Op::Write,
            ..Plan::default()
        };
        let refusal = PlanSupport::of_first_release().check(&plan, "0.1.0");
        assert!(
            refusal
                .unwrap_err()
                .message()
                .ends_with("--pattern pingpong with --op write")
        );
        assert_eq!(PlanSupport::of_this_release().check(&plan, "0.2.0"), Ok(()));
    }

    #[test]
    fn a_key_at_its_default_needs_no_support() {
        let plan = Plan {
            count: Some(5),
            op: Op::Read,
            ..Plan::default()
        };
        assert_eq!(
            without(&["rx_depth", "wait", "op=tagged"]).check(&plan, "0.0.9"),
            Ok(())
        );
    }

    #[test]
    fn this_release_supports_all_that_the_first_did() {
        assert!(
            PlanSupport::of_first_release()
                .0
                .is_subset(&PlanSupport::of_this_release().0)
        );
    }

    #[test]
    fn every_key_with_named_values_has_them_listed() {
        let support = PlanSupport::of_this_release();
        for (key, value) in keys_of(&Plan {
            wc_fields: WcField::ALL.to_vec(),
            ..Plan::default()
        }) {
            for name in names_in(&value) {
                assert!(support.0.contains(&format!("{key}={name}")), "{key}={name}");
            }
        }
    }
}
