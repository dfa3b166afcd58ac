//! Which exports were asked for and where they go, and the checks that no two collide.

use std::fmt;
use std::path::{Path, PathBuf};

use super::{Content, Format, Needs, csv, html, json};
use crate::error::{Error, Result};
use crate::output::files::OutputTarget;
use crate::output::folder::{REPORT_HTML, SUMMARY_CSV, cannot_write};

/// A path for each format that was asked for. `-` is standard output.
#[derive(Clone, Default)]
pub struct ExportPaths(Vec<(&'static Format, PathBuf)>);

/// One export, once its path has been looked up.
pub(super) struct ResolvedExport<'a> {
    pub format: &'static Format,
    pub path: &'a Path,
    /// Where the summary is saved beside it, if it is.
    pub companion: Option<PathBuf>,
}

/// The path of the JSON that is kept beside a trace.
pub fn companion_of(trace: &Path) -> PathBuf {
    let mut name = trace.file_name().unwrap_or_default().to_owned();
    name.push(".json");
    trace.with_file_name(name)
}

fn target_of(path: &Path) -> Result<OutputTarget> {
    OutputTarget::of(path).map_err(|cause| cannot_write(path, &cause))
}

impl ExportPaths {
    /// The CSV and the page in the folder of a sweep or a mesh.
    pub fn in_folder(folder: &Path) -> Self {
        Self::default()
            .with(&csv::FORMAT, folder.join(SUMMARY_CSV))
            .with(&html::FORMAT, folder.join(REPORT_HTML))
    }

    /// Only `--csv`, if a path is given.
    pub fn csv(path: Option<PathBuf>) -> Self {
        Self(Vec::from_iter(path.map(|path| (&csv::FORMAT, path))))
    }

    #[must_use]
    pub fn with(mut self, format: &'static Format, path: impl Into<PathBuf>) -> Self {
        self.0.push((format, path.into()));
        self
    }

    #[must_use]
    pub fn without(mut self, format: &Format) -> Self {
        self.0.retain(|(other, _)| *other != format);
        self
    }

    pub fn get(&self, format: &Format) -> Option<&Path> {
        let (_, path) = self.0.iter().find(|(other, _)| *other == format)?;
        Some(path)
    }

    pub fn formats(&self) -> impl Iterator<Item = &'static Format> {
        self.0.iter().map(|&(format, _)| format)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn needs_rows(&self) -> bool {
        self.formats().any(|format| match format.content {
            Content::Rows { .. } => true,
            Content::Summary { needs, .. } => needs == Needs::Excerpt,
        })
    }

    /// Whether an export goes to standard output, which must then hold nothing else.
    pub fn takes_stdout(&self) -> bool {
        let mut targets = self.0.iter().flat_map(|(_, path)| OutputTarget::of(path));
        targets.any(|target| target == OutputTarget::Stdout)
    }

    pub(super) fn resolve(&self) -> Result<Vec<ResolvedExport<'_>>> {
        let mut exports: Vec<ResolvedExport> = Vec::new();
        for &(format, ref path) in &self.0 {
            let target = target_of(path)?;
            // `--json` may name a companion, which has the same contents and is written once.
            let is_companion = exports
                .iter()
                .flat_map(|export| &export.companion)
                .any(|companion| target_of(companion).is_ok_and(|other| other == target));
            if *format == json::FORMAT && is_companion {
                continue;
            }
            let has_companion = matches!(
                format.content,
                Content::Rows {
                    has_companion: true,
                    ..
                }
            ) && matches!(target, OutputTarget::Regular(_));
            exports.push(ResolvedExport {
                format,
                path,
                companion: has_companion.then(|| companion_of(path)),
            });
        }
        Ok(exports)
    }

    /// Every file that would be written, with a name for it in messages.
    fn targets(&self) -> Result<Vec<(String, OutputTarget)>> {
        let mut targets = Vec::new();
        for export in self.resolve()? {
            let flag = export.format.flag;
            targets.push((format!("--{flag}"), target_of(export.path)?));
            if let Some(companion) = &export.companion {
                targets.push((format!("the JSON beside --{flag}"), target_of(companion)?));
            }
        }
        Ok(targets)
    }

    /// Refuses to write over a file that is being read.
    pub fn check_not_overwriting(&self, input: &Path) -> Result<()> {
        let Ok(input_target @ OutputTarget::Regular(_)) = OutputTarget::of(input) else {
            return Ok(());
        };
        let targets = self.targets()?;
        match targets.iter().find(|(_, target)| *target == input_target) {
            Some((flag, _)) => Err(Error::usage(format!(
                "{flag} would replace {}, which is an input",
                input.display()
            ))
            .help("give it another name")),
            None => Ok(()),
        }
    }

    /// Refuses two exports to one file. `others` are further flags that name a file to write, if they were given.
    pub fn check_distinct(&self, others: &[(&str, Option<&Path>)]) -> Result<()> {
        let mut targets = self.targets()?;
        for &(flag, path) in others {
            targets.extend(
                path.map(target_of)
                    .transpose()?
                    .map(|it| (flag.to_owned(), it)),
            );
        }
        for (index, (flag, target)) in targets.iter().enumerate() {
            let Some((other, _)) = targets[..index]
                .iter()
                .find(|(_, earlier)| earlier == target)
            else {
                continue;
            };
            let name = match target {
                OutputTarget::Stdout => "standard output".into(),
                OutputTarget::Stream(path) if path == Path::new("/dev/null") => continue,
                OutputTarget::Stream(path) | OutputTarget::Regular(path) => path.to_string_lossy(),
            };
            return Err(
                Error::usage(format!("{other} and {flag} would both write to {name}"))
                    .help("give each its own file"),
            );
        }
        Ok(())
    }
}

impl fmt::Debug for ExportPaths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths = self.0.iter().map(|(format, path)| (format.flag, path));
        f.debug_map().entries(paths).finish()
    }
}
