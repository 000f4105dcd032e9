//! The log on standard error.

use std::{env, fmt};

use anyhow::Context;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use crate::terminal;

/// Writes a line as keyweir's other messages to a person are written, with no time.
struct Message;

/// A service logs with times and levels. So does any other command under `KEYWEIR_LOG`; else it only warns its user.
///
/// Libraries' own logs stay off at every level: they print headers and bodies.
pub(super) fn start(is_service: bool) -> anyhow::Result<()> {
    let chosen = env::var("KEYWEIR_LOG").ok().map(|level| level.parse::<Level>()).transpose().context("KEYWEIR_LOG")?;
    let lines =
        tracing_subscriber::fmt::layer().with_writer(|| terminal::Stderr).with_target(false).log_internal_errors(false);
    let (level, lines) = match chosen {
        Some(level) => (level, lines.boxed()),
        None if is_service => (Level::INFO, lines.boxed()),
        None => (Level::WARN, lines.event_format(Message).boxed()),
    };
    let only_ours = Targets::new().with_target("keyweir", level);
    Ok(tracing_subscriber::registry().with(lines.with_filter(only_ours)).try_init()?)
}

impl<S, N> FormatEvent<S, N> for Message
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let label = match event.metadata() {
            about if about.target() == terminal::NOTICE_TARGET => "",
            about if *about.level() == Level::ERROR => "error: ",
            _ => "warning: ",
        };
        write!(line, "keyweir: {label}")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
