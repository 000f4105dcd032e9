//! Checks every chain, and says what kind of damage it finds.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    path::Path,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Layout,
    chain::{hash, is_signed},
    chain_end::End,
    layout::read_number,
    link::Link,
    pruned::{Pruned, Start},
    record::{CheckpointKind, VERSION},
    rekeys::Keys,
};

pub(super) const BAD_SIGNATURE: &str = "bad signature (another key, or records edited and hashed anew)";

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "AuditReport")]
pub struct Report {
    pub chains: u64,
    pub records: u64,
    pub faults: Vec<String>,
    /// Findings that are no sign of tampering, such as a chain that a crash left open.
    pub notes: Vec<String>,
}

/// Why the check of a chain stopped early.
enum Stop {
    Fault(String),
    Unreadable(io::Error),
}

/// The check of one chain, from its first record to its last.
struct ChainCheck<'a> {
    layout: &'a Layout,
    public_key: &'a [u8],
    chain: u64,
    /// Where the chain ended at the rekey that followed it.
    fixed_end: Option<&'a End>,
    /// The `seq` that the next record must have.
    next_seq: u64,
    /// How many records a checkpoint covers.
    signed: u64,
    previous_hash: [u8; 64],
    /// The kind of the last record, if it is a checkpoint.
    last_kind: String,
    /// Whether the last file ends in a line with no line end.
    is_torn: bool,
    /// The number of `gap` records.
    gaps: u64,
}

/// `public_key` is any one of the keys that have signed the log.
pub fn verify(layout: &Layout, public_key: &[u8]) -> io::Result<Report> {
    let mut report = Report::default();
    let latest = read_number(&layout.latest())?;
    // Retention waits while this is held, so no file is removed during the check.
    let _held = Pruned::hold(layout)?;
    let keys = Keys::read(layout, public_key)?.unwrap_or_else(|fault| {
        report.faults.push(fault);
        Keys::only(public_key)
    });
    report.notes.extend(keys.notes());
    let fixed_ends = keys.fixed_ends(layout, &mut report.faults)?;
    let pruned = Pruned::read(layout, keys.newest())?.unwrap_or_else(|fault| {
        report.faults.push(fault);
        Pruned::default()
    });
    if pruned != Pruned::default() {
        report.notes.push("older records were removed by retention, under a good signature".into());
    }
    let mut chains = layout.chains()?;
    chains.retain(|chain| !pruned.is_gone(*chain));
    if latest.is_none() && !chains.is_empty() {
        report.faults.push(format!("missing file: {}", layout.latest().display()));
    }

    let mut expected = pruned.first_kept(1);
    for chain in chains {
        report.faults.extend(missing_chains(layout, expected, chain));
        expected = pruned.first_kept(expected.max(chain.saturating_add(1)));
        let start = pruned.start(chain);
        ChainCheck::new(layout, keys.for_chain(chain), chain, &start, fixed_ends.get(&chain))
            .run(&start, &mut report)?;
    }
    let after_last = latest.unwrap_or(0).saturating_add(1).max(keys.first_chain_of_newest());
    report.faults.extend(missing_chains(layout, expected, after_last));
    Ok(report)
}

/// The fault, if the chain that was `found` comes after the one that was `expected`.
fn missing_chains(layout: &Layout, expected: u64, found: u64) -> Option<String> {
    let more = match found.saturating_sub(expected) {
        0 => return None,
        1 => String::new(),
        missing => format!(" and {} after it", missing - 1),
    };
    Some(format!("missing files: the chain {}{more}", layout.chain(expected).display()))
}

impl<'a> ChainCheck<'a> {
    fn new(layout: &'a Layout, public_key: &'a [u8], chain: u64, start: &Start, fixed_end: Option<&'a End>) -> Self {
        Self {
            layout,
            public_key,
            chain,
            fixed_end,
            next_seq: start.seq,
            signed: start.seq,
            previous_hash: start.prev.as_bytes().try_into().unwrap_or([0; 64]),
            last_kind: String::new(),
            is_torn: false,
            gaps: 0,
        }
    }

    /// Adds the chain's first fault, its notes and its counts to the report.
    fn run(mut self, start: &Start, report: &mut Report) -> io::Result<()> {
        match self.check_files(start.file) {
            Ok(note) => report.notes.extend(note),
            Err(Stop::Fault(fault)) => report.faults.push(fault),
            Err(Stop::Unreadable(error)) => return Err(error),
        }
        if self.gaps > 0 {
            let (place, gaps) = (self.layout.chain(self.chain), records(self.gaps));
            report.notes.push(format!("{} has {gaps} of a gap: see `keyweir audit --event gap`", place.display()));
        }
        report.chains += 1;
        report.records += self.next_seq - start.seq;
        Ok(())
    }

    /// Checks the chain from `file` on. Returns a note if it is not closed.
    fn check_files(&mut self, mut file: u64) -> Result<Option<String>, Stop> {
        // Read first, because a gateway may close the chain during the check.
        let closed_at = read_number(&self.layout.closed(self.chain))?;
        let listed = self.layout.files(self.chain)?;
        loop {
            let path = self.layout.file(self.chain, file);
            if !path.try_exists()? {
                return Err(fault("missing file:", &path));
            }
            // Asked first too, because the next file appears before this one is complete.
            let was_complete = self.has_records_after(file, &listed)?;
            self.check_file(&path)?;
            match (self.ends_with(CheckpointKind::Rotate), was_complete) {
                (true, true) if self.is_torn => return Err(fault("text added after the last record of", &path)),
                (true, _) => file += 1,
                (false, true) => return Err(fault("records removed from the end of", &path)),
                (false, false) => return self.check_end(&path, closed_at),
            }
            self.last_kind.clear();
        }
    }

    /// Whether the first file after `file` has records. The chain may have grown since its files were `listed`.
    fn has_records_after(&self, file: u64, listed: &[u64]) -> io::Result<bool> {
        let next_listed = listed.get(listed.partition_point(|number| *number <= file));
        for next in [file + 1].iter().chain(next_listed) {
            if let Some(size) = self.layout.file_size(self.chain, *next)? {
                return Ok(size > 0);
            }
        }
        Ok(false)
    }

    /// Checks how the last file ends. `closed_at` is the number of records that a closed chain must have.
    fn check_end(&self, path: &Path, closed_at: Option<u64>) -> Result<Option<String>, Stop> {
        let has_end = self.ends_with(CheckpointKind::End);
        if closed_at.is_some_and(|count| self.next_seq < count || !has_end) {
            return Err(fault("records removed from the end of", path));
        }
        if let Some(end) = self.fixed_end
            && (end.records, end.hash.as_bytes()) != (self.next_seq, &self.previous_hash[..])
        {
            return Err(fault("records edited, added or removed since the rekey, in the chain of", path));
        }
        let unsigned = if self.fixed_end.is_some() { 0 } else { self.next_seq - self.signed };
        let state = match (has_end, self.is_torn) {
            (true, true) => return Err(fault("text added after the last record of", path)),
            (true, false) => return Ok(None),
            (false, true) => "ends in a torn line, as after a crash",
            (false, false) => "is not closed: its gateway runs, or crashed",
        };
        Ok(Some(format!("{} {state}; unsigned records: {unsigned}", path.display())))
    }

    fn check_file(&mut self, path: &Path) -> Result<(), Stop> {
        let mut reader = BufReader::new(File::open(path)?);
        let mut line = Vec::new();
        for number in 1u64.. {
            line.clear();
            reader.read_until(b'\n', &mut line)?;
            if line.pop_if(|last| *last == b'\n').is_none() {
                self.is_torn = !line.is_empty();
                break;
            }
            let at = |what: &str, line: u64| Err(Stop::Fault(format!("{what}: {}:{}", path.display(), line.max(1))));
            if line.ends_with(b"\r") {
                return at("edited record (its line end has become CRLF; copy the files as they are)", number);
            }
            let Ok(link) = serde_json::from_slice::<Link<'_>>(&line) else { return at("edited record", number) };
            if link.v != VERSION {
                return at("record of an unknown version", number);
            }
            match (link.seq == self.next_seq, link.prev.as_bytes() == self.previous_hash) {
                (true, true) => {}
                (true, false) => return at("edited record", number - 1),
                (false, true) => return at("edited record", number),
                _ if link.seq < self.next_seq => return at("repeated or reordered record", number),
                _ if self.comes_later(reader)? => return at("reordered records", number),
                _ => return at(&format!("{} removed before", records(link.seq - self.next_seq)), number),
            }
            if self.ends_with(CheckpointKind::End) {
                return at("record added after the end", number);
            }
            self.last_kind.clear();
            self.next_seq += 1;
            if link.event == "checkpoint" || link.seq == 0 {
                if !is_signed(&line, self.public_key) || link.chain != Some(self.chain) {
                    return at(BAD_SIGNATURE, number);
                }
                self.last_kind = link.kind.unwrap_or_default().into();
                self.signed = self.next_seq;
            }
            self.gaps += u64::from(link.event == "gap");
            self.previous_hash = hash(&line);
        }
        Ok(())
    }

    fn ends_with(&self, kind: CheckpointKind) -> bool {
        self.last_kind == kind.as_str()
    }

    /// Whether the record that was expected is in the rest of the file.
    fn comes_later(&self, rest: impl BufRead) -> io::Result<bool> {
        for line in rest.split(b'\n') {
            if serde_json::from_slice::<Link<'_>>(&line?).is_ok_and(|link| link.seq == self.next_seq) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error)
    }
}

fn fault(what: &str, path: &Path) -> Stop {
    Stop::Fault(format!("{what} {}", path.display()))
}

pub(super) fn records(count: u64) -> String {
    format!("{count} record{}", if count == 1 { "" } else { "s" })
}
