//! A pickle reader for plain data, in every protocol. It has no way to import or call anything.
//!
//! Snapshots run to gigabytes, so no tree of the whole file is built. When a container is put into
//! another, it is complete, and a [`Visitor`] boils it down to a small [`Value`].

mod source;

use std::io::BufRead;

use crate::error::ReadError;
use source::{MALFORMED, Source};

/// Covers nesting, and the containers that wait in a batch to be put into another.
const MOST_OPEN: usize = 100_000;
const MOST_PENDING: usize = 10_000_000;
const MOST_REMEMBERED: usize = 1 << 30;

/// Something that a visitor made. The memo holds one for each container and string, so it is small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub u32);

impl Token {
    /// Anything of no interest, such as `None`, a float or bytes.
    pub const OTHER: Token = Token(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Int(i64),
    Token(Token),
}

pub(crate) trait Visitor {
    fn string(&mut self, text: &str) -> Result<Token, ReadError>;

    /// `items` are keys and values in turn.
    fn dict(&mut self, items: &[Value]) -> Result<Token, ReadError>;

    /// Lets a long list be digested as it grows: the visitor may rewrite its items so far.
    fn list_grew(&mut self, items: &mut Vec<Value>) -> Result<(), ReadError>;

    fn list(&mut self, items: &[Value]) -> Result<Token, ReadError>;
}

#[derive(Clone, Copy)]
enum Slot {
    Done(Value),
    /// The innermost open container that is not in a slot above this one.
    Open,
    Mark,
}

struct Container {
    is_dict: bool,
    items: Vec<Value>,
    memo: Option<usize>,
    /// Its index in the memo, or else the last index before it, so that these ascend.
    order: usize,
    token: Option<Token>,
}

impl Container {
    fn digest(&mut self, visitor: &mut impl Visitor) -> Result<Token, ReadError> {
        let token = match (self.token, self.is_dict) {
            (Some(token), _) => token,
            (None, true) => visitor.dict(&self.items)?,
            (None, false) => visitor.list(&self.items)?,
        };
        Ok(*self.token.insert(token))
    }
}

struct Machine<'a, V> {
    visitor: &'a mut V,
    stack: Vec<Slot>,
    open: Vec<Container>,
    /// Emptied lists of items, to spare the allocator.
    spare: Vec<Vec<Value>>,
    memo: Vec<Token>,
}

/// In the memo, a container that has not been digested. No visitor may make this token.
const STILL_OPEN: Token = Token(u32::MAX);
const OTHER: Value = Value::Token(Token::OTHER);

/// Returns the value of the whole pickle.
pub(crate) fn read(input: impl BufRead, visitor: &mut impl Visitor) -> Result<Value, ReadError> {
    let mut source = Source::new(input);
    let mut machine = Machine {
        visitor,
        stack: Vec::new(),
        open: Vec::new(),
        spare: Vec::new(),
        memo: Vec::new(),
    };
    loop {
        let [opcode] = source.array()?;
        if opcode == b'.' {
            return machine.pop();
        }
        machine.run(opcode, &mut source)?;
    }
}

impl<V: Visitor> Machine<'_, V> {
    #[inline(always)]
    fn run(&mut self, opcode: u8, source: &mut Source<impl BufRead>) -> Result<(), ReadError> {
        match opcode {
            // The memo.
            b'h' => self.recall(source.length::<1>()?),
            b'j' => self.recall(source.length::<4>()?),
            b'g' => self.recall(source.decimal()? as usize),
            0x94 => self.remember(self.memo.len()),
            b'q' => self.remember(source.length::<1>()?),
            b'r' => self.remember(source.length::<4>()?),
            b'p' => self.remember(source.decimal()? as usize),
            // Numbers.
            b'K' => self.push(Value::Int(source.length::<1>()? as i64)),
            b'M' => self.push(Value::Int(source.length::<2>()? as i64)),
            b'J' => self.push(Value::Int(i32::from_le_bytes(source.array()?).into())),
            0x8a => self.push(Value::Int(long(source.counted::<1>()?))),
            0x8b => self.push(Value::Int(long(source.counted::<4>()?))),
            b'I' | b'L' => self.push(Value::Int(source.decimal()?)),
            0x88 | 0x89 => self.push(Value::Int((opcode == 0x88).into())),
            // Strings.
            0x8c | b'U' => self.push_string(source.counted::<1>()?),
            b'X' | b'T' => self.push_string(source.counted::<4>()?),
            0x8d => self.push_string(source.counted::<8>()?),
            b'V' => self.push_string(source::unescape(source.line()?).as_bytes()),
            // Values that snapshots have, but that say nothing about memory.
            b'N' | 0x8f => self.push(OTHER),
            b'G' => source.array::<8>().and_then(|_| self.push(OTHER)),
            b'F' => source.line().and_then(|_| self.push(OTHER)),
            b'C' => source.counted::<1>().and_then(|_| self.push(OTHER)),
            b'B' => source.counted::<4>().and_then(|_| self.push(OTHER)),
            0x8e | 0x96 => source.counted::<8>().and_then(|_| self.push(OTHER)),
            0x90 => self.pop_to_mark().map(drop),
            // Containers. Tuples count as lists.
            b'(' => self.push_slot(Slot::Mark),
            b'}' | b']' | b')' => {
                let items = self.spare.pop().unwrap_or_default();
                self.begin(opcode == b'}', items)
            }
            b'd' | b'l' | b't' | 0x91 => {
                self.pop_to_mark().and_then(|items| self.begin(opcode == b'd', items))
            }
            0x85..=0x87 => self.pop_many(opcode - 0x84).and_then(|items| self.begin(false, items)),
            b'a' => self.pop_many(1).and_then(|items| self.extend(false, items)),
            b's' => self.pop_many(2).and_then(|items| self.extend(true, items)),
            b'e' | b'u' => self.pop_to_mark().and_then(|items| self.extend(opcode == b'u', items)),
            // The protocol's number, and the length of a frame.
            0x80 => source.array::<1>().map(drop),
            0x95 => source.array::<8>().map(drop),
            b'c' | b'i' | b'P' | b'Q' | 0x82..=0x84 | 0x93 => {
                Err(ReadError::Foreign("a pickle of Python objects, which vramp never loads"))
            }
            _ => Err(MALFORMED),
        }
    }

    #[inline(always)]
    fn push_slot(&mut self, slot: Slot) -> Result<(), ReadError> {
        if self.stack.len() == MOST_PENDING {
            return Err(ReadError::Limit("10 million items in one container"));
        }
        self.stack.push(slot);
        Ok(())
    }

    #[inline(always)]
    fn push(&mut self, value: Value) -> Result<(), ReadError> {
        self.push_slot(Slot::Done(value))
    }

    fn push_string(&mut self, bytes: &[u8]) -> Result<(), ReadError> {
        let token = self.visitor.string(&String::from_utf8_lossy(bytes))?;
        self.push(Value::Token(token))
    }

    #[inline(always)]
    fn recall(&mut self, index: usize) -> Result<(), ReadError> {
        let token = match self.memo.get(index) {
            None => return Err(MALFORMED),
            Some(&STILL_OPEN) => self.close_early(index)?,
            Some(&token) => token,
        };
        self.push(Value::Token(token))
    }

    /// A container that is recalled while it waits in a batch is complete, or contains itself.
    #[cold]
    fn close_early(&mut self, index: usize) -> Result<Token, ReadError> {
        let at = self.open.partition_point(|container| container.order < index);
        let container = self.open.get_mut(at).filter(|found| found.memo == Some(index));
        let container = container.ok_or(MALFORMED)?;
        self.memo[index] = container.digest(self.visitor)?;
        Ok(self.memo[index])
    }

    fn remember(&mut self, index: usize) -> Result<(), ReadError> {
        let token = match (self.stack.last(), self.open.last_mut()) {
            (Some(Slot::Done(Value::Token(token))), _) => *token,
            (Some(Slot::Open), Some(container)) => {
                (container.memo, container.order) = (Some(index), index);
                STILL_OPEN
            }
            _ => Token::OTHER,
        };
        // Picklers number their memo without gaps, from 0 or 1.
        if index > self.memo.len() + 1 {
            return Err(MALFORMED);
        } else if index >= MOST_REMEMBERED {
            return Err(ReadError::Limit("a billion objects"));
        } else if index >= self.memo.len() {
            self.memo.resize(index + 1, Token::OTHER);
        }
        self.memo[index] = token;
        Ok(())
    }

    fn begin(&mut self, is_dict: bool, items: Vec<Value>) -> Result<(), ReadError> {
        if self.open.len() == MOST_OPEN {
            return Err(ReadError::Limit("100,000 containers open at once"));
        }
        let order = self.memo.len().saturating_sub(1);
        self.open.push(Container { is_dict, items, memo: None, order, token: None });
        self.push_slot(Slot::Open)
    }

    fn extend(&mut self, is_dict: bool, mut items: Vec<Value>) -> Result<(), ReadError> {
        let (Some(Slot::Open), Some(container)) = (self.stack.last(), self.open.last_mut()) else {
            return Err(MALFORMED);
        };
        if container.token.is_some() {
            return Err(ReadError::Foreign("a pickle of data that contains itself"));
        } else if container.is_dict != is_dict {
            return Err(MALFORMED);
        } else if container.items.len() + items.len() > MOST_PENDING {
            return Err(ReadError::Limit("10 million items in one container"));
        } else if container.items.is_empty() {
            std::mem::swap(&mut container.items, &mut items);
        } else {
            container.items.append(&mut items);
        }
        self.spare.push(items);
        if is_dict { Ok(()) } else { self.visitor.list_grew(&mut container.items) }
    }

    fn close(&mut self, mut container: Container) -> Result<Value, ReadError> {
        let token = container.digest(self.visitor)?;
        if let Some(index) = container.memo {
            self.memo[index] = token;
        }
        container.items.clear();
        self.spare.push(container.items);
        Ok(Value::Token(token))
    }

    fn pop(&mut self) -> Result<Value, ReadError> {
        self.pop_many(1).map(|items| items[0])
    }

    fn pop_many(&mut self, count: u8) -> Result<Vec<Value>, ReadError> {
        self.pop_from(self.stack.len().checked_sub(count.into()).ok_or(MALFORMED)?)
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value>, ReadError> {
        let mark = self.stack.iter().rposition(|slot| matches!(slot, Slot::Mark));
        let items = self.pop_from(mark.ok_or(MALFORMED)? + 1)?;
        self.stack.pop();
        Ok(items)
    }

    /// Pops the slots from `first` up, closing their containers in the order of the file.
    fn pop_from(&mut self, first: usize) -> Result<Vec<Value>, ReadError> {
        let mut items = self.spare.pop().unwrap_or_default();
        let count = self.stack[first..].iter().filter(|slot| matches!(slot, Slot::Open)).count();
        let mut containers = self.open.split_off(self.open.len() - count).into_iter();
        for at in first..self.stack.len() {
            items.push(match self.stack[at] {
                Slot::Done(value) => value,
                Slot::Open => self.close(containers.next().ok_or(MALFORMED)?)?,
                Slot::Mark => return Err(MALFORMED),
            });
        }
        self.stack.truncate(first);
        Ok(items)
    }
}

/// A little-endian integer in two's complement. Only its low 64 bits are kept.
fn long(bytes: &[u8]) -> i64 {
    let mut whole = [if bytes.last().is_some_and(|&byte| byte >= 0x80) { 0xff } else { 0 }; 8];
    let kept = bytes.len().min(8);
    whole[..kept].copy_from_slice(&bytes[..kept]);
    i64::from_le_bytes(whole)
}
