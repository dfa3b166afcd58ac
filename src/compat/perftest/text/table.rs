//! The table's heading and rows, as text and as `--out_json`'s results.

use serde_json::{Value, json};

use super::RULE;
use crate::compat::perftest::figures::{LatencyRow, MessageRates, RowFigures};
use crate::compat::perftest::line::{CommandLine, OnlyFigure};

pub const LIST_HEADING: &str = "#, usec\n";

/// A number as C's `%g` prints it: six significant digits, without trailing zeros.
fn general(number: f64) -> String {
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits
            .trim_end_matches('0')
            .trim_end_matches('.')
            .to_owned(),
        false => digits.to_owned(),
    };
    let scientific = format!("{number:.5e}");
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    match exponent.parse::<i32>().unwrap_or(0) {
        exponent @ -4..6 => trimmed(&format!("{number:.*}", (5 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", trimmed(mantissa)),
    }
}

/// A line of `-H` or `-U`. Samples are numbered from 1.
pub fn list_line(number: u64, sample: f64) -> String {
    format!("{number}, {}\n", general(sample))
}

/// The rule and the columns' names.
pub fn table_heading(line: &CommandLine) -> String {
    let columns = match (line.program.is_bandwidth(), line.reports_gigabits) {
        (true, false) => {
            " #bytes     #iterations    BW peak[MiB/sec]    BW average[MiB/sec]   MsgRate[Mpps]"
        }
        (true, true) => {
            " #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]"
        }
        _ if line.duration().is_some() => {
            " #bytes        #iterations       t_avg[usec]    tps average"
        }
        _ => {
            " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    \
             t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] "
        }
    };
    let cpu_load = if line.reports_cpu_load() {
        "    CPU_Util[%]"
    } else {
        ""
    };
    format!("{RULE}{columns}{cpu_load}\n")
}

/// The number that printing with this many decimals gives.
fn rounded(number: f64, decimals: usize) -> f64 {
    format!("{number:.decimals$}").parse().unwrap_or(number)
}

/// A bandwidth row, in the line's unit.
pub struct BandwidthRow {
    iterations: u64,
    peak: f64,
    pub average: f64,
    pub mpps: f64,
}

impl BandwidthRow {
    /// The rates of both directions are added, but the iterations stay those of one.
    pub fn new(
        line: &CommandLine,
        size: u32,
        own: MessageRates,
        other: Option<MessageRates>,
    ) -> Self {
        let unit_bytes = if line.reports_gigabits {
            125e6
        } else {
            f64::from(1 << 20)
        };
        let sum = |rate: fn(MessageRates) -> f64| rate(own) + other.map_or(0.0, rate);
        Self {
            iterations: own.iterations,
            peak: sum(|it| it.peak) * f64::from(size) / unit_bytes,
            average: sum(|it| it.average) * f64::from(size) / unit_bytes,
            mpps: sum(|it| it.average) / 1e6,
        }
    }
}

/// A row in both of its forms.
pub struct FormattedRow {
    pub text: String,
    pub results: Value,
}

impl FormattedRow {
    fn alone(key: &str, figure: f64) -> Self {
        Self {
            text: format!("{figure:.6}"),
            results: json!({ key: rounded(figure, 6) }),
        }
    }

    fn bandwidth(line: &CommandLine, size: u32, row: BandwidthRow) -> Self {
        let BandwidthRow {
            iterations,
            peak,
            average,
            mpps,
        } = row;
        let (text, decimals) = match line.only_figure {
            Some(OnlyFigure::MessageRate) => return Self::alone("msgRate_avg", mpps),
            Some(_) => return Self::alone("bw_avg", average),
            None if line.reports_gigabits && average < 0.1 => (
                format!(
                    " {size:<7}    {iterations}           {peak:<7.6}            {average:<7.6}            {mpps:<7.6}"
                ),
                6,
            ),
            None => (
                format!(
                    " {size:<7}    {iterations:<10}       {peak:<7.2}            {average:<7.2}\t\t     {mpps:<7.6}"
                ),
                2,
            ),
        };
        let results = json!({
            "MsgSize": size,
            "n_iterations": iterations,
            "BW_peak": rounded(peak, decimals),
            "BW_average": rounded(average, decimals),
            "MsgRate": rounded(mpps, 6),
        });
        Self { text, results }
    }

    fn latency(size: u32, row: LatencyRow) -> Self {
        let LatencyRow {
            iterations,
            min,
            max,
            typical,
            average,
            stdev,
            p99,
            p999,
        } = row;
        Self {
            text: format!(
                " {size:<7} {iterations}          {min:<7.2}        {max:<7.2}      {typical:<7.2}  \t       \
                 {average:<7.2}     \t{stdev:<7.2}\t\t{p99:<7.2} \t\t{p999:<7.2}"
            ),
            results: json!({
                "MsgSize": size,
                "n_iterations": iterations,
                "t_min": rounded(min, 2),
                "t_max": rounded(max, 2),
                "t_typical": rounded(typical, 2),
                "t_avg": rounded(average, 2),
                "t_stdev": rounded(stdev, 2),
                "percentile_99": rounded(p99, 2),
                "percentile_99.9": rounded(p999, 2),
            }),
        }
    }

    pub fn new(line: &CommandLine, size: u32, figures: &RowFigures, cpu_load: Option<f64>) -> Self {
        let is_alone = line.only_figure.is_some();
        let mut row = match *figures {
            RowFigures::Bandwidth { own, other } => {
                Self::bandwidth(line, size, BandwidthRow::new(line, size, own, other))
            }
            RowFigures::Latency(row) if is_alone => Self::alone("avg_lat", row.average),
            RowFigures::Latency(row) => Self::latency(size, row),
            RowFigures::TimedLatency { average_us, .. } if is_alone => {
                Self::alone("t_avg", average_us)
            }
            RowFigures::TimedLatency {
                iterations,
                average_us,
                per_second,
            } => Self {
                text: format!(
                    " {size:<7}       {iterations}            {average_us:<7.2}        {per_second:<7.2}"
                ),
                results: json!({
                    "MsgSize": size,
                    "n_iterations": iterations,
                    "t_avg": rounded(average_us, 2),
                    "tps_average": rounded(per_second, 2),
                }),
            },
        };
        if let Some(percent) = cpu_load {
            row.results["CPU_util"] = rounded(percent, 2).into();
            if !is_alone {
                row.text += &format!("\t    {percent:<3.2}");
            }
        }
        row.text.push('\n');
        row
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(line: &str, size: u32, figures: RowFigures) -> FormattedRow {
        FormattedRow::new(&CommandLine::of(line).unwrap(), size, &figures, None)
    }

    #[test]
    fn samples_are_printed_as_printf_prints_them() {
        let samples = [
            0.0,
            2.0,
            0.9995,
            1234.5678,
            100_000.0,
            999_999.5,
            1_234_567.0,
        ];
        assert_eq!(
            samples.map(general),
            [
                "0",
                "2",
                "0.9995",
                "1234.57",
                "100000",
                "1e+06",
                "1.23457e+06"
            ]
        );
    }

    /// The expected texts are printf's, with perftest's formats.
    #[test]
    fn rows_have_perftests_units_and_spacing() {
        let rates = MessageRates {
            iterations: 5000,
            peak: 200_000.0,
            average: 160_000.0,
        };
        let one_way = RowFigures::Bandwidth {
            own: rates,
            other: None,
        };
        let both_ways = RowFigures::Bandwidth {
            own: rates,
            other: Some(rates),
        };
        assert_eq!(
            row("ib_write_bw", 65_536, one_way.clone()).text,
            " 65536      5000             12500.00            10000.00\t\t     0.160000\n"
        );
        assert_eq!(
            row("ib_write_bw --report_gbits", 65_536, both_ways).results,
            json!({"MsgSize": 65536, "n_iterations": 5000, "BW_peak": 209.72, "BW_average": 167.77, "MsgRate": 0.32})
        );
        assert_eq!(
            row("ib_write_bw --report_gbits", 2, one_way.clone()).text,
            " 2          5000           0.003200            0.002560            0.160000\n"
        );
        assert_eq!(
            row("ib_write_bw --output bandwidth", 65_536, one_way).text,
            "10000.000000\n"
        );
        let latency = LatencyRow {
            iterations: 1000,
            min: 1.0,
            max: 12.5,
            typical: 1.1,
            average: 1.2,
            stdev: 0.0,
            p99: 2.0,
            p999: 3.0,
        };
        assert_eq!(
            row("ib_send_lat", 2, RowFigures::Latency(latency)).text,
            " 2       1000          1.00           12.50        1.10     \t       1.20        \t0.00   \t\t2.00    \t\t3.00   \n"
        );
    }
}
