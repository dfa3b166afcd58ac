//! `run`'s workload flags, each taking a list or range. They are made from [`WorkloadArgs`], so a
//! flag that is added there can be swept.

use std::error::Error as _;
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::workload::WorkloadArgs;
use crate::error::{Error, Result};
use crate::plan::{Memory, Request};
use crate::sweep::{Grid, Parameter, Scale, expand};

fn workload() -> Command {
    WorkloadArgs::augment_args(
        Command::new("sweep")
            .no_binary_name(true)
            .disable_help_flag(true),
    )
}

fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

/// Whether the flag already takes a list in `run`, as `--wc-fields` does. Such a flag is not swept.
fn is_list(flag: &Arg) -> bool {
    flag.get_value_delimiter().is_some()
}

fn scale_of(flag: &Arg) -> Scale {
    let kind = flag.get_value_parser().type_id();
    match flag.get_value_names().and_then(<[_]>::first) {
        _ if is_switch(flag) || is_list(flag) || !flag.get_possible_values().is_empty() => {
            Scale::Words
        }
        _ if kind == std::any::TypeId::of::<Memory>() => Scale::Words,
        _ if kind == std::any::TypeId::of::<Duration>() => Scale::Nanoseconds,
        _ if kind == std::any::TypeId::of::<f64>() => Scale::Rate,
        Some(name) if name == "BYTES" => Scale::Bytes,
        _ => Scale::Number,
    }
}

/// Reads one number with the flag's own parser.
fn number(flag: &Arg, text: &str) -> Result<u64, String> {
    fn get<T: Copy + Send + Sync + 'static>(matches: &ArgMatches) -> Option<T> {
        matches.try_get_one("value").ok().flatten().copied()
    }
    let alone =
        Command::new("").arg(Arg::new("value").value_parser(flag.get_value_parser().clone()));
    let matches = alone
        .try_get_matches_from(["", "--", text])
        .map_err(|error| {
            error
                .source()
                .map_or_else(|| "expected a number".to_owned(), ToString::to_string)
        })?;
    let whole = get::<u64>(&matches)
        .or(get::<u32>(&matches).map(u64::from))
        .or(get::<u16>(&matches).map(u64::from))
        .or(get::<u8>(&matches).map(u64::from));
    let whole = whole.or(get::<Duration>(&matches).map(|time| time.as_nanos() as u64));
    match whole {
        Some(whole) => Ok(whole),
        None => Scale::rate_to_millionths(
            get(&matches).expect("a workload flag has one of these types"),
        ),
    }
}

fn words(flag: &Arg, text: &str) -> Result<Vec<String>, String> {
    let choices = flag.get_possible_values();
    let choices: Vec<&str> = choices.iter().map(|choice| choice.get_name()).collect();
    let mut words = Vec::new();
    for word in text.split(',').map(str::trim) {
        let word = match word {
            "on" | "true" if is_switch(flag) => "true",
            "off" | "false" if is_switch(flag) => "false",
            _ if is_switch(flag) => return Err("expected on, off or both".to_owned()),
            // Only the two kinds of memory have no list of choices.
            _ if choices.is_empty() => word.parse::<Memory>().map(|_| word)?,
            _ if choices.contains(&word) => word,
            _ => return Err(format!("expected some of {}", choices.join(", "))),
        };
        if !words.iter().any(|earlier| earlier == word) {
            words.push(word.to_owned());
        }
    }
    Ok(words)
}

fn parameter(flag: &Arg, text: &str) -> Result<Parameter, String> {
    let scale = scale_of(flag);
    let values = match scale {
        _ if is_list(flag) => vec![text.to_owned()],
        Scale::Words => words(flag, text)?,
        _ => expand(text, &|text| number(flag, text))?
            .into_iter()
            .map(|number| scale.plain(number))
            .collect(),
    };
    let unit = if scale == Scale::Nanoseconds {
        "_ns"
    } else {
        ""
    };
    Ok(Parameter {
        name: format!("{}{unit}", flag.get_id()),
        scale,
        values,
    })
}

/// The sweep's version of one of `run`'s flags.
fn list_flag(flag: &Arg) -> Arg {
    let mut help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let choices: Vec<String> = flag
        .get_possible_values()
        .iter()
        .map(|choice| choice.get_name().to_owned())
        .collect();
    if !is_switch(flag) {
        if !choices.is_empty() {
            help += &format!(": {}", choices.join(", "));
        }
        if let Some(default) = flag.get_default_values().first() {
            help += &format!(" [default: {}]", default.display());
        }
    }
    let original = flag.clone();
    let list = flag
        .clone()
        .action(ArgAction::Set)
        .help(help)
        .long_help(None)
        .default_value(None)
        .value_delimiter(None);
    let list = list.value_parser(move |text: &str| parameter(&original, text));
    match flag {
        _ if is_switch(flag) => list
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("on")
            .value_name("off,on"),
        _ if is_list(flag) => list,
        _ => list.value_name("LIST"),
    }
}

/// The flags that were given, in the order of `--help`.
#[derive(Debug)]
pub struct WorkloadLists(pub Vec<Parameter>);

impl Args for WorkloadLists {
    fn augment_args(command: Command) -> Command {
        command.args(workload().get_arguments().map(list_flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for WorkloadLists {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(
            workload()
                .get_arguments()
                .filter_map(|flag| matches.get_one(flag.get_id().as_str()).cloned())
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|lists| *self = lists)
    }
}

/// Each point's workload, read from the flags that `run` would be given for it.
pub fn requests(grid: &Grid) -> Result<Vec<Request>> {
    let mut command = workload();
    let word = |(parameter, index): (&Parameter, usize)| match (
        parameter.scale,
        parameter.values[index].as_str(),
    ) {
        (Scale::Words, "false") => None,
        (Scale::Words, "true") => Some(format!("--{}", parameter.title())),
        (Scale::Nanoseconds, nanos) => Some(format!("--{}={nanos}ns", parameter.title())),
        (_, value) => Some(format!("--{}={value}", parameter.title())),
    };
    let request = |point| {
        let matches = command.try_get_matches_from_mut(grid.at(point).filter_map(word));
        matches
            .and_then(|matches| WorkloadArgs::from_arg_matches(&matches))
            .map(|flags| flags.request())
            .map_err(|error| {
                let text = error.to_string();
                Error::usage(
                    text.lines()
                        .next()
                        .unwrap_or_default()
                        .trim_start_matches("error: "),
                )
                .help("see `cqtrace sweep --help`")
            })
    };
    (0..grid.points()).map(request).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::plan_settings;

    /// `summary.csv` and `compare` look a flag up in the plan by its name.
    #[test]
    fn every_flag_of_run_reaches_the_plan_under_its_own_name() {
        for flag in workload().get_arguments() {
            let last_choice = flag
                .get_possible_values()
                .last()
                .map(|choice| choice.get_name().to_owned());
            let text = match scale_of(flag) {
                _ if is_switch(flag) => "off,on".to_owned(),
                _ if is_list(flag) => "opcode,tag".to_owned(),
                Scale::Words => last_choice.unwrap_or("hugepages,cuda:1".to_owned()),
                _ => "2..4".to_owned(),
            };
            let mut parameters = vec![parameter(flag, &text).unwrap()];
            if flag.get_id() == "arrivals" {
                parameters.push(Parameter {
                    name: "rate".into(),
                    scale: Scale::Rate,
                    values: vec!["1".into()],
                });
            }
            let grid = Grid {
                parameters,
                repeats: 1,
            };
            for (request, value) in requests(&grid)
                .unwrap()
                .into_iter()
                .zip(&grid.parameters[0].values)
            {
                let Request {
                    mut plan,
                    depth,
                    rx_depth,
                    inline,
                    tags,
                } = request;
                plan.depth = depth.unwrap_or(0);
                plan.rx_depth = rx_depth.unwrap_or(0);
                plan.inline = inline.unwrap_or(0);
                plan.tags = tags;
                let setting = (grid.parameters[0].name.clone(), value.clone());
                assert!(plan_settings(&plan).contains(&setting), "{setting:?}");
            }
        }
    }
}
