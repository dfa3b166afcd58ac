//! Renders a document for the terminal.

use super::console::{BOLD, RED, plain};
use super::histogram::histogram;
use crate::output::{Block, Document, HeatMap, Note};

const WIDTH: usize = 104;
const LABEL_WIDTH: usize = 12;

/// Wraps text that starts in column `indent`, and indents the following lines to match.
fn wrapped(words: &str, indent: usize) -> String {
    let mut text = String::new();
    let mut column = indent;
    for word in plain(words).split_inclusive(' ') {
        if column + word.trim_end().chars().count() > WIDTH && column > indent {
            text = format!("{}\n{:indent$}", text.trim_end(), "");
            column = indent;
        }
        text += word;
        column += word.chars().count();
    }
    text
}

fn notes_text(notes: &[Note]) -> String {
    notes
        .iter()
        .map(|(label, note)| {
            format!(
                "{BOLD}{label:<LABEL_WIDTH$}{BOLD:#}{}\n",
                wrapped(note, LABEL_WIDTH)
            )
        })
        .collect()
}

/// The paragraphs that a block makes on the terminal.
fn block_text(block: &Block) -> Vec<String> {
    match block {
        Block::Table(table) if table.rows.is_empty() => Vec::new(),
        Block::Table(table) => vec![table.to_text()],
        Block::Notes(notes) => vec![notes_text(notes)],
        Block::HeatMaps { maps, .. } => maps.iter().map(HeatMap::to_text).collect(),
        Block::Histogram { captions, bins } => Vec::from_iter(histogram(captions, bins)),
        Block::Heading(_) | Block::Paragraph(_) | Block::Charts { .. } => Vec::new(),
    }
}

impl Document {
    /// Styled text, for `output::print`.
    pub fn to_text(&self) -> String {
        let mut heading = String::new();
        if !self.title.is_empty() {
            heading += &format!("{BOLD}{}{BOLD:#}\n", plain(&self.title));
        }
        if let Some(alert) = &self.alert {
            heading += &format!("{RED}{}{RED:#}\n", wrapped(alert, 0));
        }
        heading += &notes_text(&self.setting);

        let mut paragraphs = vec![heading];
        paragraphs.extend(self.blocks.iter().flat_map(block_text));
        paragraphs.push(notes_text(&self.findings) + &notes_text(&self.method));
        paragraphs.retain(|paragraph| !paragraph.is_empty());
        paragraphs.join("\n")
    }
}
