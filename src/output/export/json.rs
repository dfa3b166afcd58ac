//! `--json`: the summary, as `docs/summary.schema.json` describes it.

use super::{Content, Format, Needs};

pub const FORMAT: Format = Format {
    flag: "json",
    help: "Save the summary; - is standard output",
    takes_file: true,
    content: Content::Summary {
        sink: |summary, file| file.append_json(summary),
        needs: Needs::Figures,
    },
};
