//! Renders a document for the terminal.

use super::console::{BOLD, RED, plain};
use super::histogram::histogram;
use crate::output::{Block, Document, HeatMap, Note};

/// The widest that text is wrapped to, and its width if there is no terminal.
const MAX_WIDTH: usize = 104;
const MIN_WIDTH: usize = 40;
const LABEL_WIDTH: usize = 12;

/// The width of the terminal on standard output, up to `max`.
pub fn width_up_to(max: usize) -> usize {
    let size = terminal_size::terminal_size_of(std::io::stdout());
    size.map_or(max, |(width, _)| usize::from(width.0).clamp(MIN_WIDTH, max))
}

/// Wraps text that starts in column `indent`, and indents the following lines to match. Flags and
/// names are not split, so that they can be copied.
pub(super) fn wrapped(words: &str, indent: usize, width: usize) -> String {
    let options = textwrap::Options::new(width - indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .break_words(false);
    textwrap::wrap(&plain(words), options).join(&format!("\n{:indent$}", ""))
}

fn notes_text(notes: &[Note], width: usize) -> String {
    notes
        .iter()
        .map(|(label, note)| {
            format!(
                "{BOLD}{label:<LABEL_WIDTH$}{BOLD:#}{}\n",
                wrapped(note, LABEL_WIDTH, width)
            )
        })
        .collect()
}

/// The paragraphs that a block makes on the terminal.
fn block_text(block: &Block, width: usize) -> Vec<String> {
    match block {
        Block::Table(table) if table.rows.is_empty() => Vec::new(),
        Block::Table(table) => vec![table.to_text()],
        Block::Notes(notes) => vec![notes_text(notes, width)],
        Block::Sentences(paragraphs) => (paragraphs.iter())
            .map(|text| wrapped(text, 0, width) + "\n")
            .collect(),
        Block::HeatMaps { maps, .. } => maps.iter().map(HeatMap::to_text).collect(),
        Block::Histogram { captions, bins } => Vec::from_iter(histogram(captions, bins)),
        Block::Warnings(_) | Block::Heading(_) | Block::Paragraph(_) | Block::Charts { .. } => {
            Vec::new()
        }
    }
}

impl Document {
    /// Styled text, for `output::print`.
    pub fn to_text(&self) -> String {
        self.to_text_within(width_up_to(MAX_WIDTH))
    }

    pub fn to_text_within(&self, width: usize) -> String {
        let mut heading = String::new();
        if !self.title.is_empty() {
            heading += &format!("{BOLD}{}{BOLD:#}\n", wrapped(&self.title, 0, width));
        }
        if let Some(alert) = &self.alert {
            heading += &format!("{RED}{}{RED:#}\n", wrapped(alert, 0, width));
        }
        heading += &notes_text(&self.setting, width);

        let mut paragraphs = vec![heading];
        paragraphs.extend(
            self.blocks
                .iter()
                .flat_map(|block| block_text(block, width)),
        );
        paragraphs.push(notes_text(&self.findings, width) + &notes_text(&self.method, width));
        paragraphs.retain(|paragraph| !paragraph.is_empty());
        paragraphs.join("\n")
    }
}
