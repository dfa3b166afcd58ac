//! The frame of a page, and its text and tables.

use crate::output::{Table, plain};

/// Text that stays text, in an element or an attribute.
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

/// Text is escaped as it is added; only charts and `markup` go in as they are.
pub struct Page(String);

impl Page {
    pub fn new(title: &str) -> Self {
        let (title, style) = (escape(title), include_str!("page.css"));
        Self(format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{title} · cqtrace</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>{title}</h1>\n"
        ))
    }

    pub fn heading(&mut self, text: &str) {
        self.0 += &format!("<h2>{}</h2>\n", escape(text));
    }

    pub fn paragraph(&mut self, text: &str) {
        self.0 += &format!("<p>{}</p>\n", escape(text));
    }

    /// A failure or a warning, which must not be missed.
    pub fn alert(&mut self, text: &str) {
        self.0 += &format!("<p class=\"alert\">{}</p>\n", escape(text));
    }

    /// Labels, each with its text.
    pub fn notes(&mut self, notes: &[(&str, String)]) {
        let items = notes
            .iter()
            .map(|(label, text)| format!("<dt>{}</dt><dd>{}</dd>\n", escape(label), escape(text)));
        self.0 += &format!("<dl>\n{}</dl>\n", items.collect::<String>());
    }

    /// Adds nothing if the table has no rows.
    pub fn table(&mut self, table: &Table) {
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

    /// A section of charts side by side, with a hint unless that is empty. With no charts, nothing.
    pub fn charts(&mut self, heading: &str, hint: &str, charts: &[String]) {
        if !charts.is_empty() {
            self.heading(heading);
            if !hint.is_empty() {
                self.paragraph(hint);
            }
            self.markup(&format!(
                "<div class=\"charts\">\n{}</div>\n",
                charts.concat()
            ));
        }
    }

    /// Adds HTML as it is.
    pub fn markup(&mut self, html: &str) {
        self.0 += html;
    }

    pub fn finish(self) -> String {
        format!(
            "{}<footer>cqtrace {}</footer>\n</body>\n</html>\n",
            self.0,
            env!("CARGO_PKG_VERSION")
        )
    }
}
