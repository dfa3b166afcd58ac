//! A table of text, for the terminal or a page.

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// How many columns, from the first, hold words. The others hold figures and align right.
    pub word_columns: usize,
}

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            header: header.into_iter().map(Into::into).collect(),
            rows: Vec::new(),
            word_columns: 1,
        }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = impl Into<String>>) {
        self.rows.push(cells.into_iter().map(Into::into).collect());
    }

    /// Leaves out the columns in which every cell is empty.
    #[must_use]
    pub fn without_empty_columns(mut self) -> Self {
        for column in (0..self.header.len()).rev() {
            if self
                .rows
                .iter()
                .all(|row| row.get(column).is_none_or(String::is_empty))
            {
                let lines = self
                    .rows
                    .iter_mut()
                    .chain([&mut self.header])
                    .filter(|line| column < line.len());
                for line in lines {
                    line.remove(column);
                }
                self.word_columns -= usize::from(column < self.word_columns);
            }
        }
        self
    }
}
