//! The shape of a policy's fields, and its JSON Schema for editors.
//!
//! The parser reads each mapping through a [`Record`], so it accepts no field that the schema lacks. The schema
//! is the stricter about spelling (`true`, not `yes`), and knows nothing of how fields bear on each other.

use serde_json::{Map, Value, json};
use summary::{Operation, Summary};
use yaml::{Fields, Node, Result};

/// A mapping with fixed names: what messages call it, and its fields.
pub struct Record(pub &'static str, pub &'static [Field]);

/// Name, shape and description.
pub struct Field(pub &'static str, pub Type, pub &'static str);

pub enum Type {
    Text,
    /// Text that matches a regular expression.
    Pattern(&'static str),
    Boolean,
    Integer,
    Duration,
    Choice(&'static [&'static str]),
    /// An operation, a shipped summary's name, or the path of another.
    SummaryName,
    /// Any number of these. One needs no brackets.
    List(&'static Type),
    /// A mapping whose names the author chooses.
    Named(&'static Record),
    Of(&'static Record),
    Either(&'static Type, &'static Type),
    Required(&'static Type),
}

impl Record {
    pub fn read<'a>(&self, node: &'a Node) -> Result<Fields<'a>> {
        #[expect(clippy::disallowed_methods, reason = "this is the one way to it")]
        node.fields(self.0, &Vec::from_iter(self.1.iter().map(|field| field.0)))
    }

    /// The text of a schema for a file that holds this record.
    pub fn document(&self) -> String {
        let mut schema = self.schema();
        schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
        schema["title"] = json!(format!("Spin: {}", self.0));
        format!("{schema:#}\n")
    }

    fn schema(&self) -> Value {
        let property = |Field(name, shape, description): &Field| {
            let mut schema = shape.schema();
            let note = if matches!(shape, Type::Required(_)) { "Required. " } else { "" };
            schema["description"] = json!(format!("{note}{description}"));
            ((*name).to_owned(), schema)
        };
        let required =
            Vec::from_iter(self.1.iter().filter(|it| matches!(it.1, Type::Required(_))).map(|it| it.0));
        json!({
            "type": if required.is_empty() { json!(["object", "null"]) } else { json!("object") },
            "properties": Map::from_iter(self.1.iter().map(property)),
            "required": required,
            "additionalProperties": false,
        })
    }
}

impl Type {
    fn schema(&self) -> Value {
        match self {
            // YAML takes a uid, or a name such as 2024, for a number.
            Self::Text => json!({ "type": ["string", "number"] }),
            Self::Pattern(pattern) => json!({ "type": "string", "pattern": pattern }),
            Self::Boolean => json!({ "type": "boolean" }),
            Self::Integer => json!({ "type": "integer", "minimum": 0 }),
            Self::Duration => Self::Pattern(r"^([0-9.]+ *[A-Za-zµ]+ *)+$").schema(),
            Self::Choice(choices) => json!({ "enum": choices }),
            Self::SummaryName => {
                let shipped = Summary::shipped().unwrap_or_default().into_iter().filter(|it| !it.always);
                let operations = Operation::ALL.map(|it| it.name().to_owned());
                let names = Vec::from_iter(operations.into_iter().chain(shipped.map(|it| it.name)));
                json!({ "anyOf": [{ "enum": names }, Self::Pattern(r"^[./]|\.ya?ml$").schema()] })
            }
            Self::List(item) => {
                json!({ "anyOf": [{ "type": ["array", "null"], "items": item.schema() }, item.schema()] })
            }
            Self::Named(record) => {
                json!({ "type": ["object", "null"], "additionalProperties": record.schema() })
            }
            Self::Of(record) => record.schema(),
            Self::Required(shape) => shape.schema(),
            Self::Either(one, other) => json!({ "anyOf": [one.schema(), other.schema()] }),
        }
    }
}
