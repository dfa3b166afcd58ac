//! Reads callgrind's output: instructions by function, and allocations.

use std::collections::BTreeMap;

use crate::Result;

const ALLOCATORS: [&str; 6] = [
    "malloc",
    "calloc",
    "realloc",
    "posix_memalign",
    "aligned_alloc",
    "memalign",
];

/// The command that writes `file`. Given a function, it counts only the instructions inside that. Calls are counted
/// everywhere, so each thread then gets its own file.
pub fn wrapper(file: &str, inside: Option<&str>) -> Vec<String> {
    let fixed =
        "valgrind --tool=callgrind --fair-sched=yes --compress-strings=no --compress-pos=no";
    let mut command: Vec<String> = fixed.split(' ').map(str::to_owned).collect();
    command.push(format!("--callgrind-out-file={file}"));
    if let Some(function) = inside {
        command.extend([
            format!("--toggle-collect=*{function}"),
            "--separate-threads=yes".to_owned(),
        ]);
    }
    command
}

#[derive(Default)]
pub struct Counts {
    /// Instructions by object file and function, excluding those of callees.
    pub instructions: BTreeMap<(String, String), f64>,
    pub allocations: f64,
}

impl Counts {
    pub fn parse(text: &str) -> Result<Self> {
        if !text.contains("\npositions: line\nevents: Ir\n") {
            return Err("callgrind's columns are not the expected ones".into());
        }
        let mut counts = Self::default();
        let mut object = "";
        let mut function = "";
        let mut callee = "";
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            match line.split_once('=') {
                Some(("ob", path)) => object = path.rsplit('/').next().unwrap_or(path),
                // Recursion and symbol versions are marked after the name.
                Some(("fn", name)) => function = name.split(['\'', '@']).next().unwrap_or(name),
                Some(("cfn", name)) => callee = name.split(['\'', '@']).next().unwrap_or(name),
                Some(("calls", call)) => {
                    if ALLOCATORS.contains(&callee) {
                        counts.allocations += column(call, 0)?;
                    }
                    // Skip the callee's cost, which is also listed under its own name.
                    lines.next();
                }
                None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                    let name = if function.starts_with("0x") {
                        "(no symbol)"
                    } else {
                        function
                    };
                    *counts
                        .instructions
                        .entry((object.to_owned(), name.to_owned()))
                        .or_default() += column(line, 1)?;
                }
                _ => {}
            }
        }
        if counts.instructions.is_empty() {
            Err("callgrind counted nothing: was the loop renamed?".into())
        } else {
            Ok(counts)
        }
    }

    /// Subtracts a shorter run's counts, and divides the remaining instructions by the number of extra messages.
    pub fn per_extra_message(mut self, shorter: &Self, messages: u64) -> Self {
        for (name, count) in &shorter.instructions {
            *self.instructions.entry(name.clone()).or_default() -= count;
        }
        self.instructions
            .values_mut()
            .for_each(|count| *count /= messages as f64);
        self.allocations -= shorter.allocations;
        self
    }

    /// The instructions outside the emulator.
    pub fn own_instructions(&self) -> f64 {
        self.instructions
            .iter()
            .filter(|((object, _), _)| object != "libemulated_nic.so")
            .map(|(_, count)| count)
            .sum()
    }

    pub fn profile(&self) -> String {
        let mut functions: Vec<_> = self
            .instructions
            .iter()
            .filter(|&(_, &count)| count >= 0.05)
            .collect();
        functions.sort_by(|one, other| other.1.total_cmp(one.1));
        functions
            .iter()
            .map(|((object, function), count)| format!("{count:7.1}  {object:18}  {function}\n"))
            .collect()
    }
}

/// Parses one column of a line. Callgrind omits trailing zeros.
fn column(line: &str, index: usize) -> Result<f64> {
    Ok(line.split_whitespace().nth(index).unwrap_or("0").parse()?)
}
