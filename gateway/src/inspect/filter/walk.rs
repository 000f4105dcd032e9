//! The one pass over a body: it checks all of the text, and notes the spans to change.

use std::ops::Range;

use keyweir_config::{
    dialect::{Dialect, Key, Shape, ShapeId},
    refusal::{Reason, Refusal},
};

use super::{
    Edits,
    judge::Judge,
    object::{Fate, Member, Object, is_other_spelling},
    scan::{Scanner, text_of},
};

/// For one object that the rules read. The largest real one has a few dozen.
const MAX_MEMBERS: usize = 4096;
/// The list of changes is held beside the body, and must not outgrow it.
const MAX_CHANGES: usize = 100_000;

pub(super) struct Walk<'a> {
    text: &'a str,
    dialect: &'a Dialect,
    scanner: Scanner<'a>,
    pub judge: Judge<'a>,
    /// The members of the objects that are open.
    members: Vec<Member<'a>>,
    cuts: Vec<Range<usize>>,
    insertions: Vec<(usize, String)>,
}

/// Takes items out of a list or an object together with the right commas.
#[derive(Default)]
struct Commas {
    kept_any: bool,
    previous_end: usize,
    /// The start of a run of cut items that has no kept item before it.
    leading: Option<usize>,
}

impl<'a> Walk<'a> {
    pub fn new(text: &'a str, dialect: &'a Dialect, depth: u16, judge: Judge<'a>) -> Self {
        let scanner = Scanner::new(text, 0, depth);
        Self { text, dialect, scanner, judge, members: Vec::new(), cuts: Vec::new(), insertions: Vec::new() }
    }

    pub fn run(&mut self, root: ShapeId) -> Result<(), Refusal> {
        if self.scanner.peek() != Some(b'{') {
            return Err(Reason::UnreadableBody.refuse("the body is not a JSON object"));
        }
        match self.value(Some(root))? {
            Fate::Cut => Err(Reason::ServerTool.refuse("stripping would leave nothing of the request")),
            _ => self.scanner.finish(),
        }
    }

    /// `None` if nothing changes.
    pub fn into_edits(self) -> Option<Edits> {
        Edits::new(self.cuts, self.insertions)
    }

    fn value(&mut self, shape: Option<ShapeId>) -> Result<Fate, Refusal> {
        let Some(id) = shape else { return self.scanner.skip().map(|()| Fate::Kept) };
        if self.cuts.len() + self.insertions.len() > MAX_CHANGES {
            return Err(Reason::TooLarge.refuse(format!("the body would need over {MAX_CHANGES} changes")));
        }
        let shape = self.dialect.shapes.get(id);
        match self.scanner.peek() {
            Some(b'[') => self.list(id),
            Some(b'{') => self.object(shape),
            _ => {
                let start = self.scanner.at;
                self.scanner.skip()?;
                let scalar = &self.text[start..self.scanner.at];
                if scalar == "null" || !shape.reads_scalars {
                    return Ok(Fate::Kept);
                }
                let mut object = Object { text: self.text, protobuf: false, members: &mut [], scalar: Some(scalar) };
                self.judge.judge(shape, &mut object, self.judge.mark(), &mut Vec::new())
            }
        }
    }

    fn list(&mut self, shape: ShapeId) -> Result<Fate, Refusal> {
        let (mut commas, mut more) = (Commas::default(), self.scanner.open(b']')?);
        let had_items = more;
        while more {
            self.scanner.peek();
            let start = self.scanner.at;
            let fate = self.value(Some(shape))?;
            commas.item(start..self.scanner.at, fate, &mut self.cuts);
            more = self.scanner.more(b']')?;
        }
        Ok(if commas.finish(&mut self.cuts) || !had_items { Fate::Kept } else { Fate::Emptied })
    }

    fn object(&mut self, shape: &'a Shape) -> Result<Fate, Refusal> {
        let (base, mark, protobuf) = (self.members.len(), self.judge.mark(), self.dialect.rules.protobuf);
        let mut more = self.scanner.open(b'}')?;
        while more {
            let span = self.scanner.key()?;
            let written = text_of(&self.text[span.clone()])?;
            let known = known_key(shape, &written, protobuf)?;
            self.scanner.peek();
            let start = self.scanner.at;
            let fate = self.value(known.and_then(|key| key.shape).or(shape.others))?;
            let key = known.map_or(written, |key| key.name.as_str().into());
            self.members.push(Member { key, start: span.start, value: start..self.scanner.at, fate });
            if self.members.len() - base > MAX_MEMBERS {
                return Err(Reason::TooLarge.refuse(format!("an object of the body has over {MAX_MEMBERS} keys")));
            }
            more = self.scanner.more(b'}')?;
        }
        let mut object = Object { text: self.text, protobuf, members: &mut self.members[base..], scalar: None };
        object.refuse_repeats()?;
        let mut additions = Vec::new();
        let fate = self.judge.judge(shape, &mut object, mark, &mut additions)?;
        let mut commas = Commas::default();
        for member in self.members.drain(base..) {
            commas.item(member.start..member.value.end, member.fate, &mut self.cuts);
        }
        let kept_any = commas.finish(&mut self.cuts);
        if !additions.is_empty() {
            self.insertions
                .push((self.scanner.at - 1, format!("{}{}", if kept_any { "," } else { "" }, additions.join(","))));
        }
        Ok(fate)
    }
}

fn known_key<'a>(shape: &'a Shape, written: &str, protobuf: bool) -> Result<Option<&'a Key>, Refusal> {
    if let Some(key) = shape.keys.iter().find(|key| key.name == written) {
        return Ok(Some(key));
    }
    for key in &shape.keys {
        if is_other_spelling(written, &key.name, protobuf)? {
            return Ok(Some(key));
        }
    }
    Ok(None)
}

impl Commas {
    fn item(&mut self, span: Range<usize>, fate: Fate, cuts: &mut Vec<Range<usize>>) {
        match (fate, cuts.last_mut()) {
            (Fate::Cut, _) if !self.kept_any => self.leading = self.leading.or(Some(span.start)),
            (Fate::Cut, Some(last)) if last.end == self.previous_end => last.end = span.end,
            (Fate::Cut, _) => cuts.push(self.previous_end..span.end),
            _ => {
                cuts.extend(self.leading.take().map(|start| start..span.start));
                self.kept_any = true;
            }
        }
        self.previous_end = span.end;
    }

    /// Returns whether any item is left.
    fn finish(self, cuts: &mut Vec<Range<usize>>) -> bool {
        cuts.extend(self.leading.map(|start| start..self.previous_end));
        self.kept_any
    }
}
