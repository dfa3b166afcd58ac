//! Reads a trace as a user's script would, with none of cqtrace's own code.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

pub struct Row {
    columns: Rc<HashMap<String, usize>>,
    cells: csv::StringRecord,
}

impl Row {
    #[track_caller]
    pub fn text(&self, column: &str) -> &str {
        &self.cells[*self
            .columns
            .get(column)
            .unwrap_or_else(|| panic!("no column {column}"))]
    }

    /// The cell as an integer, or `None` if it is empty.
    #[track_caller]
    pub fn get(&self, column: &str) -> Option<i64> {
        Some(self.text(column))
            .filter(|text| !text.is_empty())
            .map(|text| text.parse().unwrap())
    }

    #[track_caller]
    pub fn int(&self, column: &str) -> i64 {
        self.get(column)
            .unwrap_or_else(|| panic!("{column} is empty in {:?}", self.cells))
    }
}

impl std::fmt::Debug for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.cells.iter().collect::<Vec<_>>().join(","))
    }
}

pub struct Trace {
    pub rows: Vec<Row>,
    pub json: Value,
}

impl Trace {
    #[track_caller]
    pub fn read(path: &Path) -> Self {
        let mut reader = csv::Reader::from_path(path).unwrap();
        let columns = Rc::new(
            reader
                .headers()
                .unwrap()
                .iter()
                .map(str::to_owned)
                .zip(0..)
                .collect::<HashMap<_, _>>(),
        );
        let rows = reader
            .into_records()
            .map(|cells| Row {
                columns: columns.clone(),
                cells: cells.unwrap(),
            })
            .collect();
        Self {
            rows,
            json: serde_json::from_slice(&std::fs::read(path.with_extension("csv.json")).unwrap())
                .unwrap(),
        }
    }

    pub fn stream(&self, side: &str, direction: &str) -> Vec<&Row> {
        self.rows
            .iter()
            .filter(|row| row.text("side") == side && row.text("direction") == direction)
            .collect()
    }

    /// The `seq` of a stream's rows with this status.
    pub fn seqs(&self, side: &str, direction: &str, status: &str) -> Vec<i64> {
        self.stream(side, direction)
            .iter()
            .filter(|row| row.text("status") == status)
            .map(|row| row.int("seq"))
            .collect()
    }

    /// A stream's entry in the JSON.
    #[track_caller]
    pub fn summary(&self, side: &str, direction: &str) -> &Value {
        let is_it = |stream: &&Value| stream["side"] == side && stream["direction"] == direction;
        self.json["streams"]
            .as_array()
            .unwrap()
            .iter()
            .find(is_it)
            .unwrap()
    }

    pub fn has_warning(&self, code: &str) -> bool {
        self.json["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|warning| warning["code"] == code)
    }

    /// Asserts that these streams, and no others, have `count` messages on each connection, in order and once each.
    #[track_caller]
    pub fn assert_complete(&self, streams: &[(&str, &str)], connections: i64, count: i64) {
        assert_eq!(self.json["status"], "complete");
        let mut rows = self.rows.iter();
        for side in ["client", "server"] {
            let directions = || {
                ["tx", "rx"]
                    .into_iter()
                    .filter(|&direction| streams.contains(&(side, direction)))
            };
            for (connection, direction) in (0..connections)
                .flat_map(|connection| directions().map(move |direction| (connection, direction)))
            {
                for seq in 0..count {
                    let row = rows.next().expect("more rows");
                    assert_eq!(
                        (
                            row.text("side"),
                            row.int("connection"),
                            row.text("direction"),
                            row.int("seq")
                        ),
                        (side, connection, direction, seq)
                    );
                    assert!(
                        matches!(row.text("status"), "ok" | "unsignalled"),
                        "{row:?}"
                    );
                }
            }
        }
        assert!(rows.next().is_none(), "there are more rows than messages");
    }
}

impl Trace {
    pub const BOTH_WAYS: &[(&str, &str)] = &[
        ("client", "tx"),
        ("client", "rx"),
        ("server", "tx"),
        ("server", "rx"),
    ];
    pub const ONE_WAY: &[(&str, &str)] = &[("client", "tx"), ("server", "rx")];
}
