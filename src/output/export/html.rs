//! `--html`: the run's page.

use super::{Content, Format, Needs};
use crate::output::run::run_page;

pub const FORMAT: Format = Format {
    flag: "html",
    help: "Save a page of charts that needs no network; - is standard output",
    takes_file: true,
    content: Content::Summary {
        sink: |summary, file| file.append(run_page(summary).as_bytes()),
        needs: Needs::Charts,
    },
};
