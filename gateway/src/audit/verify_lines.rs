//! Checks a copy of the log that is only lines, as an export gives them.
//!
//! Such a copy mixes chains, and only a checkpoint says which chain it is of. So each record is linked to the one that
//! its `prev` names, which sorts the lines into runs. A whole chain is one run; a second run means an edit or a gap.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::{BufRead, Read},
};

use anyhow::ensure;

use super::{
    chain::{hash, is_signed},
    link::Link,
    record::{CheckpointKind, RetentionOutcome, VERSION},
    rekeys::{Keys, Rekey},
    verify::{BAD_SIGNATURE, Report, records},
    verify_keys::TrustedKeys,
};

/// Far longer than any record.
const MAX_LINE: u64 = 16 << 20;
/// A copy with more breaks than this is a selection of records, and reading on would tell no more.
const MAX_BREAKS: usize = 5000;
const MAX_LISTED_FAULTS: usize = 50;

/// A line's SHA-256. One is kept for each record, to know a duplicate.
type Hash = [u8; 32];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// An index into [`LineCheck::files`].
    file: usize,
    line: u64,
}

/// Records that link to each other with no break.
#[derive(Clone)]
struct Run {
    first: Place,
    first_seq: u64,
    first_prev: Hash,
    last: Place,
    next_seq: u64,
    /// The `seq` after the last checkpoint.
    signed: u64,
    /// Known from the run's first checkpoint on.
    chain: Option<u64>,
    /// In a fleet, who wrote it. Each gateway counts its chains from 1.
    gateway: Option<String>,
    is_ended: bool,
}

/// The check of one copy, which may be in several files.
#[derive(Default)]
pub struct LineCheck {
    files: Vec<String>,
    runs: Vec<Run>,
    /// Each run's index, by the hash of its last record.
    tips: HashMap<Hash, usize>,
    seen: HashSet<Hash>,
    /// The first checkpoint that each key has signed in each chain.
    signers: BTreeMap<(u64, Vec<u8>), Place>,
    /// The time and place of the latest checkpoint that each key has signed.
    last_signed: BTreeMap<Vec<u8>, (String, Place)>,
    /// The lists of rekeys that checkpoints carry.
    rekey_lists: Vec<Vec<Rekey>>,
    /// Whether the copy says that retention has removed files, which explains a chain with no start.
    has_retention: bool,
    breaks: usize,
    duplicates: u64,
    /// The number of `gap` records.
    gaps: u64,
    report: Report,
}

impl LineCheck {
    pub fn read(&mut self, name: &str, mut input: impl BufRead) -> anyhow::Result<()> {
        let file = self.files.len();
        self.files.push(name.into());
        refuse_other_formats(input.fill_buf()?)?;
        let mut buffer = Vec::new();
        // A line that is cut short is no fault if it is the last.
        let mut cut = None;
        for line in 1u64.. {
            buffer.clear();
            let length = input.by_ref().take(MAX_LINE).read_until(b'\n', &mut buffer)?;
            if length == 0 || self.breaks > MAX_BREAKS {
                break;
            }
            ensure!((length as u64) < MAX_LINE, "line {line} is longer than 16 MiB, so this is no audit log");
            let text = buffer.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&buffer).trim_ascii_end();
            if text.is_empty() {
                continue;
            }
            if let Some(place) = cut.take() {
                self.fault("a line that is cut short", place);
            }
            let place = Place { file, line };
            match serde_json::from_slice::<Link<'_>>(text) {
                Ok(link) => self.add(link, text, place),
                Err(error) if error.is_eof() => cut = Some(place),
                Err(_) => self.fault("edited record, or a line that is no record", place),
            }
        }
        if let Some(place) = cut {
            self.report.notes.push(format!("the last line is cut short, and is left out: {}", self.show(place)));
        }
        Ok(())
    }

    /// Without a `trusted` key, the copy's own first key is used. With `is_partial`, a chain may lack its start.
    pub fn finish(mut self, trusted: Option<&[u8]>, is_partial: bool) -> Report {
        if self.breaks > MAX_BREAKS {
            self.report.faults.insert(0, format!("more than {MAX_BREAKS} breaks; the rest was not read"));
        }
        self.check_keys(trusted);
        let runs = self.join_runs();
        let mut started = HashSet::new();
        for run in &runs {
            if run.first_seq > 0 {
                self.explain_break(run, &runs, is_partial);
            } else if run.chain.is_some_and(|chain| !started.insert((&run.gateway, chain))) {
                self.explain_second_start(run);
            }
            if !run.is_ended {
                let (name, place, unsigned) = (run.name(), self.show(run.last), run.next_seq - run.signed);
                self.report.notes.push(format!("{name} is not closed at {place}; unsigned records: {unsigned}"));
            }
        }
        self.count(&runs);
        self.report
    }

    fn add(&mut self, link: Link<'_>, text: &[u8], place: Place) {
        let (Some(own), Some(prev)) = (decode(&hash(text)), decode(link.prev.as_bytes())) else {
            return self.fault("edited record", place);
        };
        if link.v != VERSION {
            return self.fault("record of an unknown version", place);
        }
        if !self.seen.insert(own) {
            self.duplicates += 1;
            return;
        }
        let index = self.tips.remove(&prev).unwrap_or_else(|| {
            self.breaks += usize::from(link.seq > 0);
            self.runs.push(Run::starting(&link, prev, place));
            self.runs.len() - 1
        });
        self.tips.insert(own, index);
        self.gaps += u64::from(link.event == "gap");
        self.has_retention |= link.event == "retention" && link.outcome == Some(RetentionOutcome::Removed.as_str());

        let run = &mut self.runs[index];
        let (follows, was_ended) = (link.seq == run.next_seq, run.is_ended);
        run.last = place;
        run.next_seq = run.next_seq.saturating_add(1);
        if !follows {
            self.fault("edited record", place);
        } else if was_ended {
            self.fault("record added after the end", place);
        } else if link.event == "checkpoint" || link.seq == 0 {
            self.add_checkpoint(link, text, index);
        }
    }

    /// Checks the signature by the key that the checkpoint names. Whether that key may sign is known only at the end.
    fn add_checkpoint(&mut self, link: Link<'_>, text: &[u8], index: usize) {
        let run = &mut self.runs[index];
        let place = run.last;
        let key = link.key.and_then(|key| hex::decode(key).ok()).filter(|key| is_signed(text, key));
        let chain = link.chain.filter(|chain| run.chain.is_none_or(|known| known == *chain));
        let Some((chain, key)) = chain.zip(key) else { return self.fault(BAD_SIGNATURE, place) };
        run.chain = Some(chain);
        run.signed = run.next_seq;
        run.is_ended = link.kind == Some(CheckpointKind::End.as_str());
        let latest = self.last_signed.entry(key.clone()).or_insert((String::new(), place));
        if link.time > latest.0.as_str() {
            *latest = (link.time.into(), place);
        }
        self.signers.entry((chain, key)).or_insert(place);
        if !self.rekey_lists.contains(&link.rekeys) {
            self.rekey_lists.push(link.rekeys);
        }
    }

    fn check_keys(&mut self, trusted: Option<&[u8]>) {
        let signers = std::mem::take(&mut self.signers);
        let Some((_, own_key)) = signers.keys().next() else {
            return self.report.faults.push("the copy has no checkpoint, so nothing in it is signed".into());
        };
        if trusted.is_none() {
            let key = hex::encode(own_key);
            self.report.notes.push(format!(
                "the key {key} is from the copy itself, which proves nothing of who wrote it; pass `--public-key`"
            ));
        }
        let trusted = trusted.unwrap_or(own_key);
        if self.runs.iter().any(|run| run.gateway.is_some()) {
            return self.check_fleet_keys(trusted);
        }
        let checked = self.rekey_lists.drain(..).filter_map(|rekeys| Keys::check(rekeys, trusted));
        let keys = checked.max_by_key(Keys::count_rekeys).unwrap_or_else(|| Keys::only(trusted));
        self.report.notes.extend(keys.notes());
        for ((chain, key), place) in &signers {
            if keys.for_chain(*chain) != key {
                self.fault(BAD_SIGNATURE, *place);
            }
        }
    }

    fn check_fleet_keys(&mut self, trusted: &[u8]) {
        let keys = TrustedKeys::new(trusted, self.rekey_lists.drain(..));
        self.report.notes.extend(keys.notes());
        for (key, (time, place)) in std::mem::take(&mut self.last_signed) {
            if !keys.may_sign(&key, &time) {
                self.fault(BAD_SIGNATURE, place);
            }
        }
    }

    /// Joins the runs that link up but came out of order. Files may be named in any order; lines in a file may not move.
    fn join_runs(&mut self) -> Vec<Run> {
        let mut next_of = HashMap::new();
        let mut heads = Vec::new();
        for (index, run) in self.runs.iter().enumerate() {
            match self.tips.remove(&run.first_prev) {
                Some(earlier) => drop(next_of.insert(earlier, index)),
                None => heads.push(index),
            }
        }
        let mut joined = Vec::new();
        for mut index in heads {
            let mut run = self.runs[index].clone();
            while let Some(next_index) = next_of.remove(&index) {
                let next = self.runs[next_index].clone();
                if next.first.file == run.last.file {
                    self.fault("reordered records", next.first);
                } else if run.is_ended || next.first_seq != run.next_seq {
                    self.fault("edited record", next.first);
                }
                run.append(&next);
                index = next_index;
            }
            joined.push(run);
        }
        joined
    }

    /// In a fleet, a chain's number can come again. Elsewhere it cannot.
    fn explain_second_start(&mut self, run: &Run) {
        let what = format!("{} starts a second time", run.name());
        if !self.runs.iter().any(|run| run.gateway.is_some()) {
            return self.fault(&what, run.first);
        }
        self.report.notes.push(format!("{what}, as in another state directory: {}", self.show(run.first)));
    }

    /// Says why a run does not go back to the start of its chain.
    fn explain_break(&mut self, run: &Run, runs: &[Run], is_partial: bool) {
        if self.seen.contains(&run.first_prev) {
            return self.fault("added record, or a second version of one", run.first);
        }
        let is_same_chain = |other: &Run| other.chain.is_some() && other.chain == run.chain;
        let may_precede = |other: &&Run| {
            let is_unnamed = other.chain.is_none() || run.chain.is_none();
            let may_be_same = is_unnamed && !other.is_ended && other.last < run.first;
            other.first != run.first && (is_same_chain(other) || may_be_same && other.next_seq <= run.first_seq)
        };
        let earlier = runs
            .iter()
            .filter(|other| other.gateway == run.gateway)
            .filter(may_precede)
            .filter(|other| other.first_seq <= run.first_seq);
        match earlier.max_by_key(|other| (is_same_chain(other), other.next_seq)) {
            Some(earlier) if earlier.next_seq == run.first_seq => self.fault("edited record", earlier.last),
            Some(earlier) if earlier.next_seq > run.first_seq => self.fault("edited record", run.first),
            Some(earlier) => {
                self.fault(&format!("{} removed before", records(run.first_seq - earlier.next_seq)), run.first);
            }
            None if is_partial || self.has_retention => {
                let (name, missing, place) = (run.name(), records(run.first_seq), self.show(run.first));
                self.report.notes.push(format!("{name} lacks its first {missing}, as after retention: {place}"));
            }
            None => {
                let missing = records(run.first_seq);
                self.fault(&format!("{missing} removed (or pass `--partial`, for a part of a log) before"), run.first);
            }
        }
    }

    /// Adds the totals, and the notes that are about the whole copy.
    fn count(&mut self, runs: &[Run]) {
        let mut chains: Vec<_> = runs.iter().filter_map(|run| Some((&run.gateway, run.chain?))).collect();
        chains.sort_unstable();
        chains.dedup();
        let Report { faults, notes, .. } = &mut self.report;
        for ((gateway, chain), (next_gateway, next)) in chains.iter().zip(chains.iter().skip(1)) {
            if gateway == next_gateway && next - chain > 1 {
                notes.push(format!("the copy has no chain{} between {chain} and {next}", of(gateway.as_deref())));
            }
        }
        if self.duplicates > 0 {
            notes.push(format!("lines that came more than once: {}", self.duplicates));
        }
        if self.gaps > 0 {
            notes.push(format!("the copy has {} of a gap, where the gateway's disk failed", records(self.gaps)));
        }
        if faults.len() > MAX_LISTED_FAULTS {
            let more = faults.split_off(MAX_LISTED_FAULTS).len();
            faults.push(format!("and {more} more; a selection of records, as by `--session`, cannot be verified"));
            notes.truncate(MAX_LISTED_FAULTS);
        }
        self.report.chains = chains.len() as u64;
        self.report.records = self.seen.len() as u64;
    }

    fn fault(&mut self, what: &str, place: Place) {
        self.report.faults.push(format!("{what}: {}", self.show(place)));
        self.breaks += 1;
    }

    fn show(&self, place: Place) -> String {
        format!("{}:{}", self.files[place.file], place.line)
    }
}

impl Run {
    /// A run that is about to get its first record.
    fn starting(link: &Link<'_>, prev: Hash, place: Place) -> Self {
        let seq = link.seq;
        Self {
            first: place,
            first_seq: seq,
            first_prev: prev,
            last: place,
            next_seq: seq,
            signed: seq,
            chain: None,
            gateway: link.gateway.map(Into::into),
            is_ended: false,
        }
    }

    fn append(&mut self, next: &Self) {
        self.last = next.last;
        self.next_seq = self.next_seq.max(next.next_seq);
        self.is_ended = next.is_ended;
        if next.chain.is_some() {
            self.signed = next.signed;
            self.chain = self.chain.or(next.chain);
        }
    }

    fn name(&self) -> String {
        let chain = self.chain.map_or_else(|| "a chain".into(), |chain| format!("chain {chain}"));
        chain + &of(self.gateway.as_deref())
    }
}

/// The words that say whose chain is meant, in a fleet.
fn of(gateway: Option<&str>) -> String {
    gateway.map(|name| format!(" of {name}")).unwrap_or_default()
}

fn decode(hexadecimal: &[u8]) -> Option<Hash> {
    let mut hash = [0; 32];
    hex::decode_to_slice(hexadecimal, &mut hash).ok().map(|()| hash)
}

/// Names the forms in which a copy is often saved, since each line of one would only be "no record".
fn refuse_other_formats(start: &[u8]) -> anyhow::Result<()> {
    ensure!(!start.starts_with(b"\xff\xfe") && !start.starts_with(b"\xfe\xff"), "it is in UTF-16; save it as UTF-8");
    let is_compressed = start.starts_with(b"\x1f\x8b") || start.starts_with(b"\x28\xb5\x2f\xfd");
    ensure!(!is_compressed, "it is compressed; unpack it first");
    Ok(())
}
