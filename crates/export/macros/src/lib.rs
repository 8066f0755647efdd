//! The attribute of `packrt-export`. Use it through that crate.

use proc_macro::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Error, Expr, ExprLit, FnArg, ItemFn, Lit, LitStr, Meta, Pat};

/// Exports a function to tvm-ffi hosts, under its own name or the one given: `#[export("name")]`.
#[proc_macro_attribute]
pub fn export(name: TokenStream, function: TokenStream) -> TokenStream {
    expand(name, function).unwrap_or_else(|error| error.into_compile_error().into())
}

fn expand(name: TokenStream, function: TokenStream) -> syn::Result<TokenStream> {
    let (name, function) = (syn::parse::<Option<LitStr>>(name)?, syn::parse::<ItemFn>(function)?);
    let (signature, callee) = (&function.sig, &function.sig.ident);
    let generics = &signature.generics;
    if signature.unsafety.is_some()
        || signature.asyncness.is_some()
        || generics.params.len() > generics.lifetimes().count()
    {
        let message = "an exported function cannot be unsafe, async or generic over types";
        return Err(Error::new_spanned(signature, message));
    }
    let name = name.map_or_else(|| callee.unraw().to_string(), |name| name.value());
    let [entry, metadata, doc] =
        ["", "_metadata_", "_doc_"].map(|kind| format!("__tvm_ffi_{kind}{name}"));

    let private = quote!(::packrt_export::__private);
    let labels = signature.inputs.iter().enumerate().map(label).collect::<syn::Result<Vec<_>>>()?;
    let args: Vec<_> =
        (0..labels.len()).map(|position| format_ident!("__argument_{position}")).collect();
    let pairs = (0..args.len()).flat_map(|one| (0..args.len()).map(move |other| (one, other)));
    let overlap_checks = pairs.filter(|(one, other)| one != other).map(|(one, other)| {
        let (written, written_label, other, other_label) =
            (&args[one], &labels[one], &args[other], &labels[other]);
        quote!(#private::check_apart((&#written, #written_label), (&#other, #other_label))?;)
    });
    let (count, text) = (args.len(), documentation(&function));
    // The author's function is called outside any `unsafe` block, and no name here can hide it.
    let entry_point = |symbol: &str, count: usize, body| {
        quote! {
            const _: () = {
                #[inline(always)]
                fn __body(__args: &[#private::Any; #count]) -> #private::Outcome {
                    #body
                }

                #[unsafe(export_name = #symbol)]
                unsafe extern "C" fn __entry(
                    _: *mut ::core::ffi::c_void,
                    args: *const #private::Any,
                    count: i32,
                    result: *mut #private::Any,
                ) -> i32 {
                    // SAFETY: only a host calls this symbol, in tvm-ffi's convention.
                    unsafe { #private::enter(#name, args, count, result, __body) }
                }
            };
        }
    };
    let call = entry_point(
        &entry,
        count,
        quote! {
            let [#(#args),*] = __args;
            // SAFETY: none is used before the checks that follow.
            #(let #args = unsafe { #private::read(#args, #labels) }?;)*
            #(#overlap_checks)*
            #private::finish(#callee(#(#args),*))
        },
    );
    let metadata = entry_point(
        &metadata,
        0,
        quote! {
            #(let #args = ::core::marker::PhantomData;)*
            let __result = #private::result_of(|| #callee(#(#private::never(#args)),*));
            #private::metadata(__result, &[#(#private::schema_of(#args)),*])
        },
    );
    let doc = entry_point(&doc, 0, quote!(#private::finish(#text)));
    Ok(quote!(#function #call #metadata #doc).into())
}

/// What errors call a parameter.
fn label((position, input): (usize, &FnArg)) -> syn::Result<String> {
    let FnArg::Typed(parameter) = input else {
        return Err(Error::new_spanned(input, "an exported function cannot take `self`"));
    };
    Ok(match &*parameter.pat {
        Pat::Ident(name) => format!("argument {position} (`{}`)", name.ident.unraw()),
        _ => format!("argument {position}"),
    })
}

fn documentation(function: &ItemFn) -> String {
    let lines = function.attrs.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(pair) if pair.path.is_ident("doc") => match &pair.value {
            Expr::Lit(ExprLit { lit: Lit::Str(line), .. }) => Some(line.value()),
            _ => None,
        },
        _ => None,
    });
    let unindented = |line: String| line.strip_prefix(' ').unwrap_or(&line).to_owned();
    lines.map(unindented).collect::<Vec<_>>().join("\n")
}
