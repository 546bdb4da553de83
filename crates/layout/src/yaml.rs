//! YAML as a tree that knows its lines. Every scalar is text, so `7` and `"7"` are the same.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{MessageFormatter, Spanned, UserMessageFormatter};

use crate::FileError;
use crate::refusal::quoted;

#[derive(Debug)]
pub(crate) struct Yaml {
    pub line: u64,
    pub value: Value,
}

#[derive(Debug)]
pub(crate) enum Value {
    Null,
    Text(String),
    List(Vec<Yaml>),
    Map(Vec<Field>),
}

#[derive(Debug)]
pub(crate) struct Field {
    pub line: u64,
    pub key: String,
    pub value: Yaml,
}

/// The documents that are not empty, with anchors and merge keys resolved.
pub(crate) fn documents(text: &str) -> Result<Vec<Yaml>, FileError> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // One anchor may well serve a hundred configs. The other limits still bound the work.
        budget: serde_saphyr::budget! {
            max_depth: 32,
            enforce_alias_anchor_ratio: false,
            max_documents: 1 << 16,
            max_nodes: 1 << 20,
            max_events: 1 << 22,
        },
    };
    let documents: Vec<Yaml> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            let message =
                UserMessageFormatter.format_message(&error).replace(char::is_control, " ");
            FileError::new(error.location().map(|at| at.line()), format!("invalid YAML: {message}"))
        })?;
    Ok(documents.into_iter().filter(|it| !matches!(it.value, Value::Null)).collect())
}

impl Yaml {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn fields(&self) -> Option<&[Field]> {
        match &self.value {
            Value::Map(fields) => Some(fields),
            _ => None,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.fields()?.iter().find(|field| field.key == key).map(|field| &field.value)
    }

    /// The error for a value that is not what `rule` says it must be.
    pub fn breaks(&self, rule: &str) -> FileError {
        let found = match &self.value {
            Value::Null => "empty".into(),
            Value::Text(text) => quoted(text),
            Value::List(items) if items.is_empty() => "an empty list".into(),
            Value::List(_) => "a list".into(),
            Value::Map(fields) if fields.is_empty() => "an empty mapping".into(),
            Value::Map(_) => "a mapping".into(),
        };
        FileError::new(self.line, format!("{rule}, but is {found}"))
    }

    /// The values of a mapping that may have these keys and no others.
    pub fn only<const N: usize>(
        &self,
        what: &str,
        keys: [&str; N],
    ) -> Result<[Option<&Self>; N], FileError> {
        let known = keys.join(", ");
        let rule = || self.breaks(&format!("{what} must be a mapping with the keys {known}"));
        let fields = self.fields().ok_or_else(rule)?;
        if let Some(field) = fields.iter().find(|field| !keys.contains(&field.key.as_str())) {
            let message = format!("unknown key {}; {what} takes {known}", quoted(&field.key));
            return Err(FileError::new(field.line, message));
        }
        Ok(keys.map(|key| self.get(key)))
    }
}

impl<'de> Deserialize<'de> for Yaml {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::deserialize(deserializer)?;
        Ok(Self { line: defined.line(), value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

macro_rules! as_text {
    ($($visit:ident: $scalar:ty),*) => {$(
        fn $visit<E>(self, scalar: $scalar) -> Result<Value, E> {
            Ok(Value::Text(scalar.to_string()))
        }
    )*};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text, a number, a list or a mapping")
    }

    as_text!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut fields = Vec::new();
        while let Some((key, value)) = map.next_entry::<Spanned<String>, Yaml>()? {
            fields.push(Field { line: key.defined.line(), key: key.value, value });
        }
        Ok(Value::Map(fields))
    }
}
