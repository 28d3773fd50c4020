//! A request's query string.

use tidegate::Invalid;

/// Returns the value of each of `names`. An unknown or repeated parameter is an error.
pub fn read_query<const N: usize>(
    query: &str,
    names: [&str; N],
) -> Result<[Option<String>; N], String> {
    let mut values = [const { None }; N];
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let index = names.iter().position(|known| *known == name);
        let index = index.ok_or_else(|| Invalid::unknown("parameter", &name, names).to_string())?;
        if values[index].replace(value.into_owned()).is_some() {
            return Err(format!("`{name}` is given twice"));
        }
    }
    Ok(values)
}
