//! Records as rows for a terminal.

use std::io::{self, Write};

use crate::{audit::entry::Entry, cli::output::plain};

pub(super) fn write_head(out: &mut impl Write, shows_gateway: bool) -> io::Result<()> {
    let gateway = gateway_cell("GATEWAY", shows_gateway);
    writeln!(out, "{:19}  {gateway}{:12}  {:16}  {:7}  WHAT", "TIME (UTC)", "SESSION", "ID", "VERDICT")
}

pub(super) fn write_row(
    out: &mut impl Write,
    entry: &Entry<'_>,
    coloured: bool,
    shows_gateway: bool,
) -> io::Result<()> {
    let reason = entry.reason.unwrap_or_default();
    let noted = |label: &str, text: &str| if text.is_empty() { String::new() } else { format!("{label} {text}") };
    let repeats = entry.count.filter(|count| *count > 1).map(|count| format!("{count}×")).unwrap_or_default();
    let words = match entry.event {
        "request" => {
            let subject = [&*entry.repository, &entry.package, &entry.tool].concat();
            let request = format!("{} {}{}", entry.method, entry.authority(), entry.path);
            let sql = format!("{} {}", entry.statements.join(", "), noted("on", &entry.tables.join(", ")));
            let stripped = noted("stripped", &entry.stripped.join(", "));
            vec![request, entry.command.to_string(), sql.trim().into(), reason.into(), noted("for", &subject), stripped]
        }
        "response" => {
            let tokens = entry.usage.map(|usage| format!("{} tokens", usage.total())).unwrap_or_default();
            let cost = entry.cost.map(|cost| format!("cost {cost}")).unwrap_or_default();
            let exit_status = entry.exit_status.map(|status| format!("exit {status}"));
            let status = entry.status.map(|status| status.to_string()).or(exit_status).unwrap_or_default();
            let size = format!("{} B in {} ms", entry.bytes_down, entry.duration_ms);
            vec![format!("→ {status}"), entry.outcome.replace("complete", ""), reason.into(), size, tokens, cost]
        }
        "connection" => vec![
            format!("tcp {}", entry.authority()),
            entry.outcome.into(),
            reason.into(),
            noted("from", entry.source),
            repeats,
        ],
        "packet" => vec![format!("{} {}", entry.protocol, entry.authority()), noted("from", entry.source), repeats],
        "approval" => {
            vec![
                format!("approval {}", entry.outcome),
                format!("{} {}", entry.method, entry.url),
                noted("by", entry.actor.as_deref().unwrap_or_default()),
                noted("through the", entry.by),
            ]
        }
        "access" => vec![
            format!("access {}", entry.outcome),
            format!("{} {}", entry.method, entry.path).trim().into(),
            noted("by", entry.actor.as_deref().unwrap_or_default()),
            noted("from", entry.source),
            entry.detail.to_string(),
            repeats,
        ],
        other => {
            let about = [entry.host(), entry.credential.as_deref().unwrap_or_default()].concat();
            vec![
                format!("{other} {}", entry.outcome).trim_end().into(),
                about,
                noted("by", entry.actor.as_deref().unwrap_or_default()),
                entry.detail.to_string(),
                repeats,
            ]
        }
    };
    let what = words.into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join("  ");
    let colour = [("allow", "\x1b[32m"), ("warn", "\x1b[33m"), ("deny", "\x1b[1;31m")]
        .into_iter()
        .find(|(word, _)| coloured && *word == entry.decision);
    let (on, off) = colour.map_or(("", ""), |(_, on)| (on, "\x1b[0m"));
    let time = entry.time.get(..19).unwrap_or_default().replace('T', " ");
    let [time, session, id, decision, what] = [&time, entry.session, entry.id, entry.decision, &what].map(plain);
    // Verdicts stand out from what follows from them.
    let (dim, undim) = if coloured && decision.is_empty() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let gateway = gateway_cell(entry.gateway, shows_gateway);
    writeln!(out, "{dim}{time:19}  {gateway}{session:12}  {id:16}  {on}{decision:7}{off}  {what}{undim}")
}

/// Only the table of a fleet has this column.
fn gateway_cell(name: &str, is_shown: bool) -> String {
    if is_shown { format!("{:12}  ", plain(name)) } else { String::new() }
}
