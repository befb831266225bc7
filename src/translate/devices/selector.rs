//! The CEL expressions that select devices, with the quantities and versions that Kubernetes adds to CEL.
//!
//! A fleet has many devices and few models, so an answer is kept for all that agree in what the expression reads.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cel::extractors::This;
use cel::objects::Opaque;
use cel::{Context, Env, ExecutionError, Program, RuntimeOptions, Value, extensions};
use serde::{Deserialize, Deserializer};

use crate::api::quantity;
use crate::model::{Amount, Attribute, Device, DeviceSelector, Name};
use crate::translate::fields::partial;

const MOST_ITERATIONS: u64 = 10_000;
/// Forgetting the answers now and then bounds them, for an expression that reads what no two devices share.
const MOST_ANSWERS: usize = 4096;
const TABLES: [&str; 2] = ["attributes", "capacity"];

static LANGUAGE: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut language = Env::stdlib();
    let all: [fn(&mut Env) -> _; 5] = [
        extensions::bindings,
        extensions::lists,
        extensions::sets,
        extensions::strings,
        extensions::two_var_comprehensions,
    ];
    // What could not be added shows as an unknown function.
    all.into_iter().for_each(|extension| drop(language.add_extension(extension)));
    language.set_options(RuntimeOptions::default().with_max_iterations(MOST_ITERATIONS));
    language.into()
});

thread_local! {
    static FUNCTIONS: Context<'static, 'static> = functions();
}

/// One entry of a list of `selectors`.
#[derive(Clone, Debug, PartialEq)]
pub struct Written(pub DeviceSelector);

partial! {
    struct Entry {
        cel: Source,
    }

    struct Source {
        expression: Name,
    }
}

impl<'de> Deserialize<'de> for Written {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(compile(Entry::deserialize(deserializer)?.cel.expression)))
    }
}

/// What an expression looks at: `device.TABLE["DOMAIN"]`, and then one name or any.
struct Read {
    table: usize,
    domain: String,
    name: Option<String>,
}

pub fn compile(expression: Name) -> DeviceSelector {
    let (program, reads) = (LANGUAGE.compile(&expression).map_err(|why| why.to_string()), reads(&expression));
    let answers = Mutex::new(HashMap::new());
    let test = move |device: &Device| {
        let mut digest = DefaultHasher::new();
        device.pool.0.hash(&mut digest);
        entries(device, reads.as_deref()).for_each(|entry| entry.hash(&mut digest));
        let mut answers = answers.lock().unwrap_or_else(PoisonError::into_inner);
        if answers.len() >= MOST_ANSWERS {
            answers.clear();
        }
        let answer = || evaluate(program.as_ref().map_err(String::clone)?, device, reads.as_deref());
        answers.entry(digest.finish()).or_insert_with(answer).clone()
    };
    DeviceSelector { expression, test: Arc::new(test) }
}

/// `None` if it may read anything.
fn reads(expression: &str) -> Option<Vec<Read>> {
    let read = |table: usize, rest: &str| {
        let rest = rest.strip_prefix('[')?.trim_start().strip_prefix(['"', '\''])?;
        let (domain, rest) = rest.split_once(['"', '\''])?;
        let field =
            rest.trim_start().strip_prefix(']')?.strip_prefix('.').map(|it| it.trim_start_matches('?'));
        let name = field.and_then(|field| {
            let (name, rest) =
                field.split_at(field.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(field.len()));
            (!name.is_empty() && !rest.trim_start().starts_with('(')).then(|| name.to_owned())
        });
        Some(Read { table, domain: domain.into(), name })
    };
    let uses = TABLES
        .iter()
        .enumerate()
        .flat_map(|(at, table)| expression.split(table).skip(1).map(move |it| (at, it)));
    uses.map(|(table, rest)| read(table, rest)).collect()
}

/// The table, domain, name and value of all that is read of a device.
fn entries<'a>(
    device: &'a Device,
    reads: Option<&'a [Read]>,
) -> impl Iterator<Item = (usize, &'a str, &'a str, &'a Attribute)> {
    let tables = [&device.attributes, &device.capacity].into_iter().enumerate();
    let tables =
        tables.filter(move |(at, _)| reads.is_none_or(|reads| reads.iter().any(|it| it.table == *at)));
    tables.flat_map(|(at, table)| table.iter().map(move |entry| (at, entry))).filter_map(
        move |(table, entry)| {
            let (domain, name) = entry.0.split_once('/')?;
            let is_it = |it: &Read| {
                it.table == table && it.name.as_ref().is_none_or(|it| it == name) && it.domain == domain
            };
            reads.is_none_or(|reads| reads.iter().any(is_it)).then_some((table, domain, name, &entry.1))
        },
    )
}

fn evaluate(program: &Program, device: &Device, reads: Option<&[Read]>) -> Result<bool, String> {
    let mut tables: [HashMap<String, HashMap<String, Value>>; 2] = Default::default();
    // A domain that the device lacks reads as empty.
    for read in reads.unwrap_or_default() {
        tables[read.table].entry(read.domain.clone()).or_default();
    }
    for (table, domain, name, value) in entries(device, reads) {
        let value = match value {
            Attribute::Bool(value) => Value::Bool(*value),
            Attribute::Int(value) => Value::Int(*value),
            Attribute::Text(text) => Value::from(&**text),
            Attribute::Version(text) => version(text).map_err(|why| why.to_string())?,
            Attribute::Quantity(amount) => Ordered::Quantity(*amount).into(),
        };
        tables[table].entry(domain.into()).or_default().insert(name.into(), value);
    }
    let mut fields: HashMap<&str, Value> = TABLES.into_iter().zip(tables.map(Value::from)).collect();
    fields.insert("driver", Value::from(&*device.pool.0));
    FUNCTIONS.with(|functions| {
        let mut scope = functions.new_inner_scope();
        scope.add_variable_from_value("device", fields);
        match program.execute(&scope) {
            Ok(Value::Bool(answer)) => Ok(answer),
            Ok(_) => Err("a selector gives neither true nor false".into()),
            Err(why) => Err(format!("a selector fails on a device of driver {}: {why}", device.pool.0)),
        }
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Ordered {
    Quantity(Amount),
    Version(semver::Version),
}

impl Opaque for Ordered {
    fn runtime_type_name(&self) -> &str {
        match self {
            Self::Quantity(_) => "kubernetes.Quantity",
            Self::Version(_) => "kubernetes.Semver",
        }
    }
}

impl From<Ordered> for Value {
    fn from(value: Ordered) -> Self {
        Self::Opaque(Arc::new(value))
    }
}

type Outcome<T = Value> = Result<T, ExecutionError>;

fn version(text: &str) -> Outcome {
    let version =
        semver::Version::parse(text).map_err(|why| ExecutionError::function_error("semver", why))?;
    Ok(Ordered::Version(semver::Version { build: semver::BuildMetadata::EMPTY, ..version }).into())
}

fn ordered(value: &Value) -> Option<&Ordered> {
    if let Value::Opaque(value) = value { value.downcast_ref() } else { None }
}

fn compare(a: &Value, b: &Value) -> Outcome<Ordering> {
    match (ordered(a), ordered(b)) {
        (Some(Ordered::Quantity(a)), Some(Ordered::Quantity(b))) => Ok(a.cmp(b)),
        (Some(Ordered::Version(a)), Some(Ordered::Version(b))) => Ok(a.cmp(b)),
        _ => Err(ExecutionError::ValuesNotComparable(a.clone(), b.clone())),
    }
}

fn millis(value: &Value) -> Option<i128> {
    match (value, ordered(value)) {
        (Value::Int(units), _) => Some(Amount::from_units(*units).millis()),
        (_, Some(Ordered::Quantity(amount))) => Some(amount.millis()),
        _ => None,
    }
}

/// A method of quantities or versions that takes no argument.
fn property(name: &str, value: &Value) -> Option<Value> {
    let whole =
        |amount: &Amount| i64::try_from(amount.millis() / 1000).ok().filter(|_| amount.millis() % 1000 == 0);
    let int = |number: u64| i64::try_from(number).ok().map(Value::Int);
    match (name, ordered(value)?) {
        ("isInteger", Ordered::Quantity(amount)) => Some(Value::Bool(whole(amount).is_some())),
        ("asInteger", Ordered::Quantity(amount)) => whole(amount).map(Value::Int),
        ("asApproximateFloat", Ordered::Quantity(amount)) => Some(Value::Float(amount.as_f64())),
        ("sign", Ordered::Quantity(amount)) => Some(Value::Int(amount.cmp(&Amount::ZERO) as i64)),
        ("major", Ordered::Version(version)) => int(version.major),
        ("minor", Ordered::Version(version)) => int(version.minor),
        ("patch", Ordered::Version(version)) => int(version.patch),
        _ => None,
    }
}

fn functions() -> Context<'static, 'static> {
    let mut all = Context::with_env(LANGUAGE.clone());
    let amount = |text: Arc<String>| -> Outcome {
        let amount = quantity::parse(&text).map_err(|why| ExecutionError::function_error("quantity", why))?;
        Ok(Ordered::Quantity(amount).into())
    };
    drop(all.add_function("quantity", amount));
    drop(all.add_function("semver", |text: Arc<String>| version(&text)));
    drop(all.add_function("isQuantity", |text: Arc<String>| quantity::parse(&text).is_ok()));
    drop(all.add_function("isSemver", |text: Arc<String>| version(&text).is_ok()));
    let comparisons: [(_, fn(_) -> _); 3] = [
        ("compareTo", |order: Ordering| Value::Int(order as i64)),
        ("isGreaterThan", |order| Value::Bool(order.is_gt())),
        ("isLessThan", |order| Value::Bool(order.is_lt())),
    ];
    for (name, answer) in comparisons {
        drop(all.add_function(name, move |This(own): This<Value>, other: Value| {
            compare(&own, &other).map(answer)
        }));
    }
    for (name, sign) in [("add", 1), ("sub", -1)] {
        drop(all.add_function(name, move |This(own): This<Value>, other: Value| -> Outcome {
            let sum = || millis(&own)?.checked_add(millis(&other)?.checked_mul(sign)?);
            let sum = sum().map(|millis| Value::from(Ordered::Quantity(Amount::from_millis(millis))));
            sum.ok_or_else(|| ExecutionError::not_supported_as_method(name, own))
        }));
    }
    for name in ["isInteger", "asInteger", "asApproximateFloat", "sign", "major", "minor", "patch"] {
        let unsupported = move |own| ExecutionError::not_supported_as_method(name, own);
        drop(all.add_function(name, move |This(own): This<Value>| {
            property(name, &own).ok_or_else(|| unsupported(own))
        }));
    }
    all
}
