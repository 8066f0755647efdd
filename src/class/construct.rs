//! Making objects: with a class's own constructor, or field by field if it has none.

use std::ptr::{self, NonNull};

use super::{Class, Instance, fields};
use crate::base::{Context, Result, ensure, error, fail};
use crate::function::{Arguments, Callable, Function};
use crate::object::reflection::{
    CONSTRUCTOR, DEFAULT_IS_FACTORY, FieldInfo, NOT_IN_CONSTRUCTOR, ONLY_BY_NAME, keep_value,
};
use crate::object::{Member, MemberKind, Object, Value, ValueRef, types};

/// The constructor of a class that declares none. It takes the fields.
pub(crate) struct FromFields {
    pub(crate) class: Class,
    /// The object after which the arguments are names and values in turn.
    pub(crate) names_follow: Value,
}

impl FromFields {
    pub(crate) fn register(self) -> Result<()> {
        let (index, function) = (self.class.0, Function::from_callable(self));
        types::set_attribute(index, CONSTRUCTOR.as_bytes(), keep_value((&function).into())?)
    }
}

impl Callable for FromFields {
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        let marker = args.iter().position(|arg| arg.is_same_as(self.names_follow.view()));
        let (in_order, named) = marker.map_or((args, &[][..]), |at| (&args[..at], &args[at + 1..]));
        self.class.assemble(in_order, named, false)
    }
}

impl Class {
    /// Makes an object. A class that declares no constructor takes its fields, those with a default last.
    ///
    /// # Errors
    /// If the class cannot be constructed, or not from these arguments.
    pub fn construct(self, args: impl Arguments) -> Result<Instance> {
        self.constructor(&[])?.call(args)
    }

    /// The constructor as a function, whose last arguments are the fields that `named` lists.
    ///
    /// # Errors
    /// If the class cannot be constructed, or `named` is not empty and the class has a constructor of
    /// its own.
    pub fn constructor(self, named: &[&str]) -> Result<Function> {
        let key = self.key();
        let function = self
            .registered_constructor()
            .ok_or_else(|| error!(TYPE, "{key} has no constructor"))?;
        if named.is_empty() {
            return Ok(function);
        }
        let takes_fields = function.downcast::<FromFields>().is_some();
        ensure!(
            takes_fields,
            TYPE,
            "the constructor of {key} takes no arguments by name, got {named:?}"
        );
        let names = named.iter().map(|name| Value::new(*name)).collect::<Result<Vec<_>>>()?;
        Ok(Function::packed(move |args| {
            let (least, given) = (names.len(), args.len());
            ensure!(
                given >= least,
                TYPE,
                "{key}: expected at least {least} arguments, got {given}"
            );
            let (in_order, values) = args.split_at(given - least);
            let named = names.iter().zip(values).flat_map(|(name, value)| [name.as_ref(), *value]);
            self.assemble(in_order, &named.collect::<Vec<_>>(), false)
        }))
    }

    /// Constructors are not inherited.
    fn registered_constructor(self) -> Option<Function> {
        match self.reflection().methods.iter().find(|method| method.is_constructor()) {
            Some(method) => method.function().get().ok(),
            None => types::attribute(self.0, CONSTRUCTOR.as_bytes())?.get().ok(),
        }
    }

    /// The fields that may be given without their names, in the order in which they are.
    fn unnamed_fields(self) -> Vec<&'static FieldInfo> {
        let mut fields = self.fields();
        fields.retain(|field| !field.has(NOT_IN_CONSTRUCTOR | ONLY_BY_NAME));
        fields.sort_by_key(|field| field.default().is_some());
        fields
    }

    pub(super) fn describe_field_constructor(self) -> Option<Member> {
        self.registered_constructor()?.downcast::<FromFields>()?;
        let parameter = |field: &FieldInfo| {
            let member = Member { kind: MemberKind::Field, ..field.describe() };
            format!("{member}{}", if field.default().is_some() { " = ..." } else { "" })
        };
        let mut parameters: Vec<_> = self.unnamed_fields().into_iter().map(parameter).collect();
        let mut named = self.fields();
        named.retain(|field| field.has(ONLY_BY_NAME) && !field.has(NOT_IN_CONSTRUCTOR));
        parameters.extend(named.first().map(|_| "*".into()));
        parameters.extend(named.into_iter().map(parameter));
        let signature = Some(format!("({}) -> {}", parameters.join(", "), self.key()));
        Some(Member {
            name: CONSTRUCTOR.into(),
            kind: MemberKind::Constructor,
            signature,
            doc: String::new(),
        })
    }

    fn blank(self) -> Result<Object> {
        let creator = self.reflection().metadata.and_then(|metadata| metadata.creator);
        let (create, mut header) = (
            creator.ok_or_else(|| error!(TYPE, "it has no default constructor"))?,
            ptr::null_mut(),
        );
        // SAFETY: the class registered this function to make an object, whose reference is then ours.
        unsafe {
            fields::checked(|| create(&raw mut header))?;
            Ok(Object::from_raw(
                NonNull::new(header).ok_or_else(|| error!(RUNTIME, "it made no object"))?,
            ))
        }
    }

    /// An object made field by field. `named` has names and values in turn, and `any_field` lets it
    /// name those that are left out of the constructor.
    pub(crate) fn assemble(
        self,
        in_order: &[ValueRef<'_>],
        named: &[ValueRef<'_>],
        any_field: bool,
    ) -> Result<Value> {
        let assembled = || {
            let (unnamed, all) = (self.unnamed_fields(), self.fields());
            let (most, given) = (unnamed.len(), in_order.len());
            ensure!(
                given <= most,
                TYPE,
                "expected at most {most} arguments without names, got {given}"
            );
            let (pairs, odd) = named.as_chunks::<2>();
            ensure!(odd.is_empty(), TYPE, "expected names and values in turn, got {}", named.len());
            let is_open = |field: &FieldInfo| any_field || !field.has(NOT_IN_CONSTRUCTOR);
            let mut values: Vec<_> = unnamed.into_iter().zip(in_order).collect();
            for [name, value] in pairs {
                let name: &str = name.get()?;
                let field = all
                    .iter()
                    .rfind(|field| field.labels.name() == name.as_bytes() && is_open(field));
                let field = *field.ok_or_else(|| error!(TYPE, "it takes no field `{name}`"))?;
                ensure!(
                    values.iter().all(|(set, _)| !ptr::eq(*set, field)),
                    TYPE,
                    "`{name}` is given twice"
                );
                values.push((field, value));
            }
            let object = self.blank()?;
            for field in all {
                let name = String::from_utf8_lossy(field.labels.name());
                let given = values.iter().find(|(set, _)| ptr::eq(*set, field));
                let made: Value;
                let value = match (given, field.default()) {
                    (Some((_, value)), _) => **value,
                    (None, Some(factory)) if field.has(DEFAULT_IS_FACTORY) => {
                        made = factory.get::<Function>()?.call(())?;
                        made.as_ref()
                    }
                    (None, Some(default)) => default,
                    (None, None) if is_open(field) => fail!(TYPE, "the field `{name}` is missing"),
                    (None, None) => continue,
                };
                // SAFETY: the object and the field are both of this class.
                unsafe { fields::write(&object, field, value) }
                    .context(|| format!("the field `{name}`"))?;
            }
            Ok(Value::from_object(object))
        };
        assembled().context(|| format!("constructing {}", self.key()))
    }
}
