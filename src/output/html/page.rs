//! Renders a document as a page.

use super::heat::heat_chart;
use crate::output::{Block, Document, Note, Table, plain};
use crate::trace::Warning;

/// Escapes text for use in an element or an attribute.
pub fn escape(text: &str) -> String {
    let entities = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("\"", "&quot;"),
        ("'", "&#39;"),
    ];
    entities
        .iter()
        .fold(plain(text), |text, (character, entity)| {
            text.replace(character, entity)
        })
}

/// A page being built. Text is escaped as it is added; only charts go in unescaped.
struct Page(String);

impl Page {
    fn new(title: &str) -> Self {
        let title = escape(title);
        let style = include_str!("page.css");
        Self(format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{title} · cqtrace</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>{title}</h1>\n"
        ))
    }

    fn heading(&mut self, text: &str) {
        self.0 += &format!("<h2>{}</h2>\n", escape(text));
    }

    fn paragraph(&mut self, text: &str) {
        self.0 += &format!("<p>{}</p>\n", escape(text));
    }

    /// A failure or a warning, which must not be missed.
    fn alert(&mut self, text: &str) {
        self.0 += &format!("<p class=\"alert\">{}</p>\n", escape(text));
    }

    fn warnings(&mut self, warnings: &[Warning]) {
        for Warning {
            message, remedy, ..
        } in warnings
        {
            self.alert(&format!("Warning: {message}; help: {remedy}"));
        }
    }

    /// Adds the notes as a definition list.
    fn notes(&mut self, notes: &[Note]) {
        let items = notes
            .iter()
            .map(|(label, text)| format!("<dt>{}</dt><dd>{}</dd>\n", escape(label), escape(text)));
        self.0 += &format!("<dl>\n{}</dl>\n", items.collect::<String>());
    }

    /// Adds nothing if the table has no rows.
    fn table(&mut self, table: &Table) {
        let line = |tag: &str, cells: &[String]| {
            let cells = cells.iter().enumerate().map(|(column, cell)| {
                let class = if column < table.word_columns {
                    " class=\"words\""
                } else {
                    ""
                };
                format!("<{tag}{class}>{}</{tag}>", escape(cell))
            });
            format!("<tr>{}</tr>\n", cells.collect::<String>())
        };
        if !table.rows.is_empty() {
            let rows: String = table.rows.iter().map(|row| line("td", row)).collect();
            self.0 += &format!(
                "<div class=\"table\"><table>\n{}{rows}</table></div>\n",
                line("th", &table.header)
            );
        }
    }

    /// Adds a section of charts side by side, unless there are none. An empty hint is left out.
    fn charts(&mut self, heading: &str, hint: &str, charts: &[String]) {
        if !charts.is_empty() {
            self.heading(heading);
            if !hint.is_empty() {
                self.paragraph(hint);
            }
            let class = if charts.len() == 1 {
                "charts wide"
            } else {
                "charts"
            };
            self.0 += &format!("<div class=\"{class}\">\n{}</div>\n", charts.concat());
        }
    }

    fn block(&mut self, block: &Block) {
        match block {
            Block::Table(table) => self.table(table),
            Block::Notes(notes) => self.notes(notes),
            Block::Sentences(paragraphs) => {
                for text in paragraphs {
                    self.0 += &format!("<p class=\"answer\">{}</p>\n", escape(text));
                }
            }
            Block::HeatMaps {
                heading,
                hint,
                maps,
            } => {
                let charts: Vec<String> = maps.iter().map(heat_chart).collect();
                self.charts(heading, hint, &charts);
            }
            Block::Histogram { .. } => {}
            Block::Warnings(warnings) => self.warnings(warnings),
            Block::Heading(text) => self.heading(text),
            Block::Paragraph(text) => self.paragraph(text),
            Block::Charts {
                heading,
                hint,
                charts,
            } => self.charts(heading, hint, charts),
        }
    }

    fn finish(self) -> String {
        format!(
            "{}<footer>cqtrace {}</footer>\n</body>\n</html>\n",
            self.0,
            env!("CARGO_PKG_VERSION")
        )
    }
}

impl Document {
    pub fn to_html(&self) -> String {
        let mut page = Page::new(&self.title);
        for alert in self.alert.iter().chain(&self.error) {
            page.alert(alert);
        }
        page.notes(&[&self.setting[..], &self.findings].concat());
        page.warnings(&self.warnings);
        for block in &self.blocks {
            page.block(block);
        }
        if !self.method.is_empty() {
            page.heading("The measurement");
            page.notes(&self.method);
        }
        page.finish()
    }
}
