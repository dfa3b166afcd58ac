//! The progress bar.

use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle, WeakProgressBar};

use super::plain;

/// The bar that is on the screen, if any.
static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Hides the bar while `write` prints, so that the two do not share a line.
pub(super) fn without_bar(write: impl FnOnce()) {
    let bar = BAR
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .as_ref()
        .and_then(WeakProgressBar::upgrade);
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// A progress bar on standard error, if that is a terminal. It draws only when it is updated.
pub struct ProgressDisplay {
    bar: Option<ProgressBar>,
    /// The phase, and whether it has a total.
    showing: Option<(String, bool)>,
    drawn: Instant,
}

impl ProgressDisplay {
    const REDRAW: Duration = Duration::from_millis(80);

    pub fn new() -> Self {
        let bar = std::io::stderr().is_terminal().then(ProgressBar::no_length);
        *BAR.lock().unwrap_or_else(PoisonError::into_inner) =
            bar.as_ref().map(ProgressBar::downgrade);
        Self {
            bar,
            showing: None,
            drawn: Instant::now(),
        }
    }

    pub fn update(&mut self, phase: &str, done: u64, total: Option<u64>) {
        let Some(bar) = &self.bar else { return };
        if self
            .showing
            .as_ref()
            .is_none_or(|(shown, bounded)| shown != phase || *bounded != total.is_some())
        {
            let template = match total {
                Some(_) => "{msg} {wide_bar:.cyan/blue} {human_pos}/{human_len}, {eta} left",
                None => "{msg} {spinner} {prefix}{elapsed}",
            };
            if let Ok(style) = ProgressStyle::with_template(template) {
                bar.set_style(style.progress_chars("━╸─"));
            }
            bar.reset_eta();
            self.showing = Some((phase.to_owned(), total.is_some()));
        } else if self.drawn.elapsed() < Self::REDRAW {
            return;
        }
        self.drawn = Instant::now();
        bar.set_message(plain(phase));
        bar.update(|state| {
            state.set_len(total.unwrap_or(u64::MAX));
            state.set_pos(done);
        });
        bar.set_prefix(if done > 0 {
            format!("{}, ", indicatif::HumanCount(done))
        } else {
            String::new()
        });
    }
}

impl Default for ProgressDisplay {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
