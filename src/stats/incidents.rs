//! Gives `explain` the usual times that it measures slowness against.

use super::{Distribution, Summary};
use crate::error::Result;
use crate::explain::{Incident, Outline, StreamTimes, UsualTimes, find_incidents};
use crate::trace::Rows;

impl Summary {
    /// The whole run's, even if this summary is of a selection.
    pub fn usual_times(&self) -> UsualTimes {
        if let Some(usual) = &self.whole_run_times {
            return usual.clone();
        }
        match &self.earlier_times {
            Some(earlier) => self.own_times().with_medians_of(earlier),
            None => self.own_times(),
        }
    }

    /// The times of this summary's rows.
    pub fn own_times(&self) -> UsualTimes {
        let mut usual = UsualTimes::default();
        let median = |times: Option<&Distribution>| times.map_or(0, |times| times.p50);
        for stream in self
            .streams
            .iter()
            .filter(|stream| stream.figures.rows > 0 || stream.unsent.is_some())
        {
            let figures = &stream.figures;
            let times = StreamTimes {
                transit_ns: median(figures.headline()),
                latency_ns: median(figures.latency_ns.as_ref()),
                poll_delay_ns: median(figures.poll_delay_ns.as_ref()),
                slowest_ns: stream.slowest.first().map_or(0, |slowest| slowest.total_ns),
                clock_bound_ns: figures.clock_bound_ns.unwrap_or(0),
                lost: figures.lost.unwrap_or(0),
                unsent: stream.unsent.unwrap_or(0),
            };
            usual.set(stream.side, stream.direction, times);
        }
        usual
    }

    /// The worst first.
    pub fn listed_incidents(&self) -> &[Incident] {
        self.incidents.as_deref().unwrap_or_default()
    }

    /// Fills in the incidents, from a second pass over the rows that this summary and `outline` were made from.
    /// They stay unknown if the run recorded no times.
    pub fn add_incidents(&mut self, rows: &(impl Rows + ?Sized), outline: &Outline) -> Result<()> {
        let is_timed = |stream: &super::Stream| stream.figures.headline().is_some();
        if self.streams.iter().any(is_timed) {
            let found = find_incidents(rows, outline, self.info.as_ref(), &self.usual_times())?;
            self.incidents = Some(found.listed);
            self.incidents_omitted = found.omitted;
            self.omitted_causes = found.omitted_causes;
        }
        Ok(())
    }
}
