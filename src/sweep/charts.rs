//! A sweep's charts: one parameter on the x axis, and a line for each combination of the others.

use super::medians::{Medians, common};
use super::{Grid, Parameter, Scale};
use crate::output::Block;
use crate::output::html::{Axis, Point, Series, line_chart};
use crate::stats::Spread;
use crate::units::{Unit, format_nanos};

/// One for each colour of the palette.
const MAX_LINES_IN_A_CHART: usize = 8;
const MAX_GROUPS: usize = 12;

type SweepFigure = (&'static str, Unit, fn(&Medians) -> Option<Spread>);

const FIGURES: [SweepFigure; 4] = [
    ("Median latency", Unit::Nanoseconds, |at| at.p50),
    ("99th percentile", Unit::Nanoseconds, |at| at.p99),
    ("Message rate", Unit::MessagesPerSecond, |at| {
        at.messages_per_second
    }),
    ("Payload", Unit::BitsPerSecond, |at| at.bits_per_second),
];

struct ChartLine {
    name: String,
    /// For each of the line's points: the index of its x value, and its number in the grid.
    points: Vec<(usize, usize)>,
}

/// The axis, and where each value lies on it.
fn x_axis(parameter: &Parameter) -> (Axis, Vec<f64>) {
    let numbers = parameter
        .values
        .iter()
        .map(|value| value.parse().ok().filter(|number: &f64| number.is_finite()));
    let numbers = numbers
        .collect::<Option<Vec<f64>>>()
        .filter(|_| parameter.scale != Scale::Words);
    let is_wide = Spread::of(numbers.iter().flatten().copied().map(Some))
        .is_some_and(|all| all.max >= 8.0 * all.min);
    let places = numbers.unwrap_or_else(|| {
        (0..parameter.values.len())
            .map(|index| index as f64)
            .collect()
    });
    let mut ticks: Vec<(f64, String)> = places
        .iter()
        .enumerate()
        .map(|(index, &at)| (at, parameter.label(index)))
        .collect();
    ticks.sort_by(|one, other| one.0.total_cmp(&other.0));
    let is_even = ticks.len() > 2
        && ticks
            .windows(3)
            .all(|three| three[1].0 - three[0].0 == three[2].0 - three[1].0);
    let label = if parameter.scale == Scale::Rate {
        "load asked of each connection".to_owned()
    } else {
        parameter.title()
    };
    let axis = if is_wide && !is_even {
        Axis::log(&label, Unit::Count)
    } else {
        Axis::linear(&label, Unit::Count)
    };
    (axis.with_ticks(ticks), places)
}

fn lines(grid: &Grid, x_parameter: &Parameter) -> Vec<ChartLine> {
    let mut lines: Vec<ChartLine> = Vec::new();
    for point in 0..grid.points() {
        let (along, others): (Vec<_>, Vec<_>) = grid
            .varying_at(point)
            .partition(|(parameter, _)| std::ptr::eq(*parameter, x_parameter));
        let name = others
            .iter()
            .map(|(parameter, index)| parameter.setting(*index))
            .collect::<Vec<_>>()
            .join(", ");
        let name = if name.is_empty() {
            "median".to_owned()
        } else {
            name
        };
        match lines.iter_mut().rfind(|line| line.name == name) {
            Some(line) => line.points.push((along[0].1, point)),
            None => lines.push(ChartLine {
                name,
                points: vec![(along[0].1, point)],
            }),
        }
    }
    lines
}

fn chart(
    (title, unit, of): SweepFigure,
    x_parameter: &Parameter,
    lines: &[ChartLine],
    medians: &[Medians],
) -> Option<String> {
    let (axis, places) = x_axis(x_parameter);
    let is_time = unit == Unit::Nanoseconds;
    let time = common(medians, |at| &at.time);
    let point = |&(index, point): &(usize, usize)| {
        let at = &medians[point];
        let figure = of(at)?;
        let range = (figure.repeats > 1).then_some((figure.min, figure.max));
        let mut hover = format!(
            "{} at {}",
            unit.format(figure.median),
            x_parameter.label(index)
        );
        if let Some((min, max)) = range {
            hover += &format!(" ({} to {})", unit.format(min), unit.format(max));
        }
        if is_time && let Some(bound) = at.clock_bound_ns {
            hover += &format!(", clock ±{}", format_nanos(bound as f64));
        }
        if is_time && time.is_none() {
            hover += &format!(", {}", at.time);
        }
        Some(Point {
            x: places[index],
            y: figure.median,
            spread: range,
            hover: Some(hover),
        })
    };
    let series = lines.iter().enumerate().map(|(colour, line)| {
        let mut points: Vec<Point> = line.points.iter().filter_map(point).collect();
        points.sort_by(|one, other| one.x.total_cmp(&other.x));
        Series {
            name: line.name.clone(),
            colour,
            points,
        }
    });
    let series: Vec<Series> = series.filter(|series| !series.points.is_empty()).collect();
    let all = Spread::of(
        series
            .iter()
            .flat_map(|series| &series.points)
            .map(|point| Some(point.y)),
    )?;
    let label = if is_time {
        time.unwrap_or("time (the table says which)")
    } else {
        "client to server"
    };
    let y_axis = if all.min > 0.0 && all.max > 20.0 * all.min {
        Axis::log(label, unit)
    } else {
        Axis::linear(label, unit)
    };
    Some(line_chart(title, axis, y_axis, &series))
}

/// The x axis is `--rate` if that varies, and otherwise the number with the most values.
pub fn blocks(grid: &Grid, medians: &[Medians]) -> Vec<Block> {
    let preference = |parameter: &&Parameter| {
        (
            parameter.scale == Scale::Rate,
            parameter.scale != Scale::Words,
            parameter.values.len(),
        )
    };
    let Some(x_parameter) = grid.varying().max_by_key(preference) else {
        return Vec::new();
    };
    let heading = match x_parameter.scale {
        Scale::Rate => "Latency against load".to_owned(),
        _ => format!("Against {}", x_parameter.title()),
    };
    let lines = lines(grid, x_parameter);
    let groups = lines.chunks(MAX_LINES_IN_A_CHART);
    let count = groups.len();
    let mut blocks = Vec::new();
    for (number, lines) in groups.enumerate().take(MAX_GROUPS) {
        let charts: Vec<String> = FIGURES
            .into_iter()
            .filter_map(|figure| chart(figure, x_parameter, lines, medians))
            .collect();
        let part = if count > 1 {
            format!(" ({} of {count})", number + 1)
        } else {
            String::new()
        };
        let whiskers = if grid.repeats > 1 {
            "Whiskers reach the least and the greatest repeat. "
        } else {
            ""
        };
        blocks.push(Block::charts(
            &format!("{heading}{part}"),
            &format!("{whiskers}Point at a dot for its value."),
            charts,
        ));
    }
    if count > MAX_GROUPS {
        blocks.push(Block::Paragraph(
            "The other lines are too many to draw. The table has every point.",
        ));
    }
    blocks
}
