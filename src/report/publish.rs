//! Shows the document of a sweep, a mesh or a comparison.

use crate::error::Result;
use crate::output::export::{ExportPaths, html};
use crate::output::{Document, OutputFile, print, print_to_stderr, print_warning};

/// Saves the page if `paths` asks for one, and prints the text and the warnings.
pub fn publish(document: &Document, paths: &ExportPaths) -> Result<()> {
    if let Some(path) = paths.get(&html::FORMAT) {
        OutputFile::save(path, document.to_html().as_bytes())?;
    }
    if paths.takes_stdout() {
        print_to_stderr(&document.to_text());
    } else {
        print(&document.to_text())?;
    }
    document.warnings.iter().for_each(print_warning);
    Ok(())
}
