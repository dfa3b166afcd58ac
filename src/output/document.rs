//! What a run, a sweep, a mesh or a comparison has to show, apart from how it is rendered.

use super::{HeatMap, Table};
use crate::stats::Bins;
use crate::trace::Warning;

const MAX_LISTED: usize = 12;

/// A label and a sentence.
pub type Note = (&'static str, String);

/// `to_text` renders it for the terminal, and `to_html` as a page.
#[derive(Default)]
pub struct Document {
    pub title: String,
    /// Why the figures are incomplete. It follows the title.
    pub alert: Option<String>,
    /// The error that the command ends with. Only the page shows it, since `main` prints it too.
    pub error: Option<String>,
    /// What ran where. It comes before the blocks.
    pub setting: Vec<Note>,
    /// What the reader should notice. It goes where the reader looks first: at the top of a page,
    /// and at the bottom of the terminal.
    pub findings: Vec<Note>,
    /// The page shows these. On the terminal they go to standard error, apart from the text.
    pub warnings: Vec<Warning>,
    pub blocks: Vec<Block>,
    /// How the figures were measured. It comes last.
    pub method: Vec<Note>,
}

/// A part of a document's body. A block with nothing in it is left out.
pub enum Block {
    Table(Table),
    Notes(Vec<Note>),
    /// Each is a paragraph.
    Sentences(Vec<String>),
    /// Only the page shows the heading and the hint.
    HeatMaps {
        heading: &'static str,
        hint: &'static str,
        maps: Vec<HeatMap>,
    },
    /// On the terminal only, with a caption beside each of its two lines.
    Histogram {
        captions: [String; 2],
        bins: Bins,
    },
    /// On the page only, for a document whose warnings are to follow its first blocks.
    Warnings(Vec<Warning>),
    /// On the page only.
    Heading(&'static str),
    /// On the page only.
    Paragraph(&'static str),
    /// On the page only. Each chart is a `<figure>` from `output::html`.
    Charts {
        heading: String,
        hint: String,
        charts: Vec<String>,
    },
}

impl Block {
    pub fn charts(heading: &str, hint: &str, charts: impl IntoIterator<Item = String>) -> Self {
        Self::Charts {
            heading: heading.to_owned(),
            hint: hint.to_owned(),
            charts: charts.into_iter().collect(),
        }
    }
}

/// The first few items, and then how many more there are.
pub(super) fn abridged(items: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut items = items.into_iter();
    let mut listed: Vec<String> = items.by_ref().take(MAX_LISTED).collect();
    let more = items.count();
    if more > 0 {
        listed.push(format!("and {more} more"));
    }
    listed
}

/// A note for each of the first few items. Only the first has the label.
pub fn listed(label: &'static str, items: impl IntoIterator<Item = String>) -> Vec<Note> {
    std::iter::once(label)
        .chain(std::iter::repeat(""))
        .zip(abridged(items))
        .collect()
}
