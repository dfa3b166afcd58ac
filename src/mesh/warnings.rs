//! The warnings about a mesh's ranks, as opposed to its runs.

use std::collections::BTreeMap;

use super::MeshResults;
use crate::trace::{Warning, WarningCode};

impl MeshResults {
    pub(super) fn rank_warnings(&self) -> Vec<Warning> {
        let mut warnings = self.warnings_from_members();
        warnings.extend(self.mixed_links_warning());
        warnings
    }

    /// Each kind once, in the words of the first rank that has it.
    fn warnings_from_members(&self) -> Vec<Warning> {
        let mut kinds = BTreeMap::new();
        for (rank, member) in self.members.iter().enumerate() {
            for warning in member.iter().flat_map(|member| &member.warnings) {
                kinds.entry(&warning.code).or_insert((rank, warning, 0)).2 += 1;
            }
        }
        let merged = |(rank, first, ranks): (usize, &Warning, usize)| {
            let mut message = format!("{}: {}", self.name(rank), first.message);
            if ranks > 1 {
                message += &format!(" (the first of {ranks} such ranks)");
            }
            Warning {
                message,
                ..first.clone()
            }
        };
        kinds.into_values().map(merged).collect()
    }

    /// Only ranks that are paired must agree, since one rail may be InfiniBand and another RoCE.
    fn mixed_links_warning(&self) -> Option<Warning> {
        let link = |rank: usize| self.members[rank].as_ref()?.link;
        let (from, to, ours, theirs) = self.pairs().find_map(|(from, to)| {
            let (ours, theirs) = (link(from)?, link(to)?);
            (ours != theirs).then_some((from, to, ours, theirs))
        })?;
        Some(Warning::new(
            WarningCode::MixedLinks,
            format!(
                "the ranks' link types differ: {} is on {ours}, and {} on {theirs}",
                self.name(from),
                self.name(to)
            ),
            "put every rank on one network with --subnet or --device",
        ))
    }
}
