//! What the reader is looking for.

/// Each word costs a pass over the cluster.
const MAX_SEARCH: usize = 400;

/// Messages say these of what is not so, as in "until a recheck finds it healthy".
const STATES_ONLY: [&str; 3] = ["free", "healthy", "ready"];
/// What people type, and the word that stands for it here.
const SYNONYMS: [(&str, &str); 2] = [("not ready", "notready"), ("tainted", "taint")];

/// What something can be found by.
#[derive(Clone, Default)]
pub struct Keywords {
    /// Any part of these two finds it.
    names: String,
    messages: String,
    /// Each is a `field:value`, to be given in full. That of a state may go without its `is:`.
    facts: Vec<String>,
}

fn lowered<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    texts.into_iter().flat_map(|text| [text, " "]).collect::<String>().to_lowercase()
}

impl Keywords {
    pub fn of<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self { names: lowered(names), ..Self::default() }
    }

    pub fn saying<'a>(self, messages: impl IntoIterator<Item = &'a str>) -> Self {
        Self { messages: lowered(messages), ..self }
    }

    pub fn with(mut self, field: &str, value: &str) -> Self {
        self.facts.push(format!("{field}:{}", value.to_lowercase()));
        self
    }

    pub fn is(self, state: &str) -> Self {
        self.with("is", state)
    }

    fn have(&self, word: &str) -> bool {
        self.facts.iter().any(|fact| fact == word || fact.strip_prefix("is:") == Some(word))
            || self.names.contains(word)
            || (self.messages.contains(word) && !STATES_ONLY.contains(&word))
    }
}

pub struct Query {
    /// As it was typed.
    pub search: String,
    /// From 1. It may lie past the last.
    pub page: usize,
    words: Vec<String>,
}

impl Query {
    pub fn parse(query: &str) -> Self {
        let value = |name| {
            let mut pairs = form_urlencoded::parse(query.as_bytes());
            pairs.find(|(key, _)| key == name).unwrap_or_default().1
        };
        let search: String = value("q").chars().take(MAX_SEARCH).collect();
        let typed = format!(" {} ", Vec::from_iter(search.split_whitespace()).join(" "));
        let meant = SYNONYMS.iter().fold(typed.to_lowercase(), |text, (typed, meant)| {
            text.replace(&format!(" {typed} "), &format!(" {meant} "))
        });
        let words = meant.split_whitespace().map(String::from).collect();
        Self { search, page: value("page").parse().unwrap_or(1).max(1), words }
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Whether each word is among the keywords of a thing or of what it is part of.
    pub fn finds(&self, keywords: &[&Keywords]) -> bool {
        self.words.iter().all(|word| keywords.iter().any(|keywords| keywords.have(word)))
    }
}

/// The address of a page of a search's results.
pub fn link(search: &str, page: usize) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("q", search);
    if page > 1 {
        query.append_pair("page", &page.to_string());
    }
    format!("/?{}", query.finish())
}
