//! Charts as SVG. CSS alone shows the values under the pointer, in a line above the plot.

use std::collections::BTreeSet;

use super::{Axis, escape};

pub(super) const WIDTH: f64 = 548.0;
const HEIGHT: f64 = 268.0;
const LEFT: f64 = 88.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = HEIGHT - 40.0;
const LANE_HEIGHT: f64 = 16.0;
/// The number of colours that page.css defines.
const COLOURS: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// The minimum and maximum `y`, drawn as a whisker.
    pub spread: Option<(f64, f64)>,
    /// What to show on hover, in place of the two values.
    pub hover: Option<String>,
}

impl Point {
    pub fn new(x: f64, y: f64) -> Self {
        Self {
            x,
            y,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Series {
    pub name: String,
    /// An index into the palette, which wraps around.
    pub colour: usize,
    pub points: Vec<Point>,
}

/// A chart with its title and legend, as a `<figure>` for `Block::Charts`.
pub(super) fn figure(title: &str, legend: &[(usize, &str)], height: f64, body: &str) -> String {
    let key = |&(colour, name): &(usize, &str)| {
        format!(
            "<span class=\"c{}\">{}</span> ",
            colour % COLOURS,
            escape(name)
        )
    };
    let title = escape(title);
    let legend = legend.iter().map(key).collect::<String>();
    format!(
        "<figure><figcaption><b>{title}</b> {legend}</figcaption>\n\
         <svg viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" aria-label=\"{title}\">\n{body}</svg></figure>\n"
    )
}

/// A shape that shows some text while the pointer is on it.
pub(super) fn hover(shape: &str, text: &str) -> String {
    format!(
        "<g class=\"h\">{shape}<text y=\"12\">{}</text></g>\n",
        escape(text)
    )
}

/// A pair of axes to draw on.
pub struct Plot {
    x: Axis,
    y: Axis,
    /// The height of the lanes between the plot and the labels of its x axis.
    lanes_height: f64,
    body: String,
}

impl Plot {
    pub fn new(x: Axis, y: Axis) -> Self {
        Self::with_lanes(x, y, &[])
    }

    /// With a lane of each name below the plot, which shares its x axis.
    pub fn with_lanes(x: Axis, y: Axis, lanes: &[&str]) -> Self {
        let mut body = String::new();
        let lanes_height = LANE_HEIGHT * lanes.len() as f64;
        let floor = BOTTOM + lanes_height;
        for (lane, name) in lanes.iter().enumerate() {
            let bottom = BOTTOM + LANE_HEIGHT * (lane + 1) as f64;
            body += &format!(
                "<path class=\"grid\" d=\"M{LEFT} {bottom}H{RIGHT}\"/><text class=\"end lane\" x=\"{}\" y=\"{}\">{}</text>\n",
                LEFT - 6.0,
                bottom - 3.0,
                escape(name)
            );
        }
        for (place, label) in x.ticks(0.11) {
            let at = LEFT + place * (RIGHT - LEFT);
            let below = floor + 15.0;
            body += &format!("<path class=\"grid\" d=\"M{at:.1} {TOP}V{floor}\"/>");
            body += &format!(
                "<text class=\"mid\" x=\"{at:.1}\" y=\"{below}\">{}</text>\n",
                escape(&label)
            );
        }
        for (place, label) in y.ticks(0.08) {
            let at = BOTTOM - place * (BOTTOM - TOP);
            let beside = LEFT - 6.0;
            body += &format!("<path class=\"grid\" d=\"M{LEFT} {at:.1}H{RIGHT}\"/>");
            body += &format!(
                "<text class=\"end\" x=\"{beside}\" y=\"{:.1}\">{}</text>\n",
                at + 4.0,
                escape(&label)
            );
        }
        let x_pixel = LEFT.midpoint(RIGHT);
        let y_pixel = TOP.midpoint(BOTTOM);
        let foot = HEIGHT + lanes_height - 7.0;
        body += &format!("<path class=\"frame\" d=\"M{LEFT} {TOP}V{BOTTOM}H{RIGHT}\"/>");
        body += &format!(
            "<text class=\"mid\" x=\"{x_pixel}\" y=\"{foot}\">{}</text>",
            escape(&x.label)
        );
        body += &format!(
            "<text class=\"mid\" transform=\"translate(10 {y_pixel})rotate(-90)\">{}</text>\n",
            escape(&y.label)
        );
        Self {
            x,
            y,
            lanes_height,
            body,
        }
    }

    fn x_pixel(&self, x: f64) -> f64 {
        LEFT + self.x.place(x) * (RIGHT - LEFT)
    }

    fn y_pixel(&self, y: f64) -> f64 {
        BOTTOM - self.y.place(y) * (BOTTOM - TOP)
    }

    fn path(&mut self, class: &str, colour: usize, path: &str) {
        self.body += &format!(
            "<path class=\"{class} c{}\" d=\"{path}\"/>\n",
            colour % COLOURS
        );
    }

    fn places(&self, points: impl IntoIterator<Item = (f64, f64)>) -> impl Iterator<Item = String> {
        points
            .into_iter()
            .map(|(x, y)| format!("{:.1} {:.1}", self.x_pixel(x), self.y_pixel(y)))
    }

    pub fn line(&mut self, colour: usize, points: impl IntoIterator<Item = (f64, f64)>) {
        let path: Vec<_> = self.places(points).collect();
        if !path.is_empty() {
            self.path("line", colour, &format!("M{}", path.join("L")));
        }
    }

    pub fn dots(&mut self, colour: usize, points: impl IntoIterator<Item = (f64, f64)>) {
        let path: String = self
            .places(points)
            .map(|place| format!("M{place}h0"))
            .collect();
        self.path("dots", colour, &path);
    }

    /// Small dots, of which those that would cover each other become one, which bounds the page's size.
    pub fn scatter(&mut self, colour: usize, points: impl IntoIterator<Item = (f64, f64)>) {
        let snap = |pixel: f64| 2 * (pixel / 2.0).round() as i64;
        let places: BTreeSet<_> = (points.into_iter())
            .map(|(x, y)| (snap(self.x_pixel(x)), snap(self.y_pixel(y))))
            .collect();
        let path: String = places.iter().map(|(x, y)| format!("M{x} {y}h0")).collect();
        self.path("scatter", colour, &path);
    }

    /// The pixels between two `x`, within the plot and wide enough to see.
    fn pixels_between(&self, (from, to): (f64, f64)) -> Option<(f64, f64)> {
        let (left, right) = (self.x_pixel(from).max(LEFT), self.x_pixel(to).min(RIGHT));
        (left <= right).then(|| (left, right.max(left + 2.0)))
    }

    /// Shades the whole height between two `x`, with a label above. Call it before drawing on top.
    pub fn band(&mut self, span: (f64, f64), label: &str) {
        if let Some((left, right)) = self.pixels_between(span) {
            self.body += &format!(
                "<path class=\"band\" d=\"M{left:.1} {TOP}H{right:.1}V{}H{left:.1}\"/><text class=\"mark\" x=\"{:.1}\" y=\"{}\">{}</text>\n",
                BOTTOM + self.lanes_height,
                left.midpoint(right),
                TOP - 2.0,
                escape(label)
            );
        }
    }

    /// Fills a lane between two `x`, and shows the text while the pointer is there.
    pub fn lane_bar(&mut self, lane: usize, colour: usize, span: (f64, f64), text: &str) {
        if let Some((left, right)) = self.pixels_between(span) {
            let top = BOTTOM + LANE_HEIGHT * lane as f64 + 3.0;
            let path = format!("M{left:.1} {top}H{right:.1}v10H{left:.1}");
            self.path("bar", colour, &path);
            self.body += &hover(&format!("<path d=\"{path}\"/>"), text);
        }
    }

    /// Fills ascending ranges of `y` between two `x`. Each is at least two pixels high, and those
    /// that nearly touch become one, which bounds the page's size.
    pub fn column(
        &mut self,
        colour: usize,
        (from, to): (f64, f64),
        ranges: impl Iterator<Item = (f64, f64)>,
    ) {
        let mut runs: Vec<(f64, f64)> = Vec::new();
        for (low, high) in ranges {
            let (bottom, top) = (
                self.y_pixel(low).round() + 1.0,
                self.y_pixel(high).round() - 1.0,
            );
            match runs.last_mut() {
                Some(last) if last.1 - bottom < 2.0 => last.1 = top,
                _ => runs.push((bottom, top)),
            }
        }
        let x = self.x_pixel(from.midpoint(to));
        let width = (self.x_pixel(to) - self.x_pixel(from)).max(2.0);
        let path: String = runs
            .iter()
            .map(|(bottom, top)| format!("M{x:.1} {bottom}V{top}"))
            .collect();
        self.body += &format!(
            "<path class=\"cloud c{}\" stroke-width=\"{width:.1}\" d=\"{path}\"/>\n",
            colour % COLOURS
        );
    }

    /// Shows the text while the pointer is anywhere between two `x`.
    pub fn hover_between(&mut self, (from, to): (f64, f64), text: &str) {
        let (left, right) = (self.x_pixel(from), self.x_pixel(to));
        self.body += &hover(
            &format!("<path d=\"M{left:.1} {TOP}H{right:.1}V{BOTTOM}H{left:.1}\"/>"),
            text,
        );
    }

    pub fn finish(self, title: &str, legend: &[(usize, &str)]) -> String {
        figure(title, legend, HEIGHT + self.lanes_height, &self.body)
    }
}

/// Lines through points, on axes that stretch to hold them.
pub fn line_chart(title: &str, x: Axis, y: Axis, series: &[Series]) -> String {
    line_chart_over(|_| (), title, x, y, series)
}

/// A [`line_chart`] on top of what `background` draws.
pub fn line_chart_over(
    background: impl FnOnce(&mut Plot),
    title: &str,
    x: Axis,
    y: Axis,
    series: &[Series],
) -> String {
    let points = || series.iter().flat_map(|series| &series.points);
    let spreads = points()
        .filter_map(|point| point.spread)
        .flat_map(<[f64; 2]>::from);
    let y = y.holding(points().map(|point| point.y).chain(spreads));
    let mut plot = Plot::new(x.holding(points().map(|point| point.x)), y);
    background(&mut plot);
    for Series { colour, points, .. } in series {
        let values = || points.iter().map(|point| (point.x, point.y));
        plot.line(*colour, values());
        if points.len() <= 24 {
            plot.dots(*colour, values());
        }
        for (x, (low, high)) in points
            .iter()
            .filter_map(|point| Some((point.x, point.spread?)))
        {
            plot.line(*colour, [(x, low), (x, high)]);
        }
    }
    for (name, point) in series
        .iter()
        .flat_map(|series| series.points.iter().map(move |point| (&series.name, point)))
    {
        let values = || format!("{} at {}", plot.y.format(point.y), plot.x.format(point.x));
        let text = format!("{name}: {}", point.hover.clone().unwrap_or_else(values));
        let (x, y) = (plot.x_pixel(point.x), plot.y_pixel(point.y));
        plot.body += &hover(
            &format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"6\"/>"),
            &text,
        );
    }
    plot.finish(
        title,
        &series
            .iter()
            .map(|series| (series.colour, series.name.as_str()))
            .collect::<Vec<_>>(),
    )
}

/// One stacked bar: its label, and the length of each part that is known.
pub type Bar = (String, Vec<Option<f64>>);

/// Horizontal stacked bars. `parts` gives each part's colour and name. A negative part is drawn
/// with no length.
pub fn bar_chart(title: &str, axis: Axis, parts: &[(usize, &str)], bars: &[Bar]) -> String {
    const PITCH: f64 = 22.0;
    let left = 176.0;
    let right = WIDTH - 56.0;
    let bottom = TOP + PITCH * bars.len() as f64;
    let axis = axis.holding(
        bars.iter()
            .map(|(_, lengths)| lengths.iter().flatten().map(|part| part.max(0.0)).sum()),
    );
    let x_pixel = |place: f64| left + place * (right - left);
    let mut body = String::new();
    for (place, label) in axis.ticks(0.15) {
        body += &format!(
            "<path class=\"grid\" d=\"M{:.1} {TOP}V{bottom}\"/>",
            x_pixel(place)
        );
        body += &format!(
            "<text class=\"mid\" x=\"{:.1}\" y=\"{}\">{}</text>\n",
            x_pixel(place),
            bottom + 15.0,
            escape(&label)
        );
    }
    for (row, (label, lengths)) in bars.iter().enumerate() {
        let top = TOP + PITCH * row as f64 + 4.0;
        let baseline = TOP + PITCH * row as f64 + 15.0;
        body += &format!(
            "<text class=\"end\" x=\"{}\" y=\"{baseline}\">{}</text>",
            left - 6.0,
            escape(label)
        );
        let mut drawn = 0.0;
        let mut descriptions = Vec::new();
        for (&(colour, name), length) in parts
            .iter()
            .zip(lengths)
            .filter_map(|(part, &length)| Some((part, length?)))
        {
            let from = x_pixel(axis.place(drawn));
            drawn += length.max(0.0);
            let width = x_pixel(axis.place(drawn)) - from;
            body += &format!(
                "<path class=\"bar c{colour}\" d=\"M{from:.1} {top}h{width:.1}v14H{from:.1}\"/>"
            );
            descriptions.push(format!("{name} {}", axis.format(length)));
        }
        let total = axis.format(lengths.iter().flatten().sum());
        body += &format!(
            "<text x=\"{:.1}\" y=\"{baseline}\">{total}</text>",
            x_pixel(axis.place(drawn)) + 5.0
        );
        body += &hover(
            &format!("<path d=\"M0 {}H{WIDTH}v{PITCH}H0\"/>", top - 4.0),
            &descriptions.join(" · "),
        );
    }
    let is_used = |part: usize| bars.iter().any(|(_, lengths)| lengths[part].is_some());
    let legend: Vec<_> = (0..parts.len())
        .filter(|&part| is_used(part))
        .map(|part| parts[part])
        .collect();
    figure(title, &legend, bottom + 22.0, &body)
}
