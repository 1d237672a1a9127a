//! Decodes the parameters of an RPC method.

/// Declares a method's parameters and decodes them into local variables. Others are refused.
macro_rules! params {
    ($value:expr => { $($(#[$meta:meta])* $field:ident: $type:ty),* $(,)? }) => {
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params { $($(#[$meta])* $field: $type),* }
        let Params { $($field),* } = rpc::decode($value)?;
    };
}
pub(crate) use params;
