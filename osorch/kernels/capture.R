# Writes a cell's value in the form that osorch.kernels.capture reads.
function(value, source, stem) {
  force(value)
  code <- parse(text = source, keep.source = FALSE)
  if (!length(code) || is.null(value)) return()
  last <- code[[length(code)]]
  statements <- c("<-", "<<-", "=", "library", "require", "source")
  if (is.call(last) && is.name(last[[1]]) && as.character(last[[1]]) %in% statements) return()

  tables <- list()
  write_frame <- function(frame, keys) {
    path <- paste0(stem, ".", length(tables))
    if (is.character(attr(frame, "row.names"))) frame <- cbind(row.names = rownames(frame), frame)
    if (requireNamespace("arrow", quietly = TRUE)) arrow::write_parquet(frame, path)
    else if (requireNamespace("nanoparquet", quietly = TRUE)) nanoparquet::write_parquet(frame, path)
    else stop("R needs the package nanoparquet or arrow to return a frame. Install one.")
    tables[[length(tables) + 1]] <<- list(keys = I(keys), format = "frame")
    NULL
  }
  # jsonlite would round to 15 digits, and write Inf as a string.
  number <- function(x) {
    text <- if (is.na(x)) "null" else if (is.finite(x)) sprintf("%.17g", x)
      else if (x > 0) "Infinity" else "-Infinity"
    structure(text, class = "json")
  }
  plain <- function(x, keys) {
    if (is.null(x)) return(NULL)
    if (is.data.frame(x)) return(write_frame(x, keys))
    if (is.factor(x) || inherits(x, c("Date", "POSIXt"))) x <- setNames(as.character(x), names(x))
    if (is.table(x) && length(dim(x)) == 1) x <- c(x)
    if (is.matrix(x)) return(lapply(seq_len(nrow(x)), function(i) plain(as.list(x[i, ]), c(keys, i - 1))))
    if (!(is.atomic(x) || is.list(x)) || (is.list(x) && is.object(x)) || is.complex(x))
      stop("An R object of class ", class(x)[1], " has no JSON form. Return a list or a frame.")
    if (is.atomic(x) && length(x) == 1 && is.null(names(x)))
      return(if (is.double(x)) number(x) else as.vector(x))
    named <- !is.null(names(x))
    steps <- if (named) make.unique(ifelse(nzchar(names(x)), names(x), seq_along(x))) else seq_along(x) - 1
    items <- lapply(seq_along(x), function(i) plain(x[[i]], c(keys, steps[[i]])))
    if (named) setNames(items, steps) else items
  }
  setNames <- stats::setNames
  described <- tryCatch(
    list(value = plain(value, character()), tables = tables),
    error = function(error) list(problem = conditionMessage(error))
  )
  text <- jsonlite::toJSON(described, auto_unbox = TRUE, null = "null", na = "null", json_verbatim = TRUE)
  writeLines(enc2utf8(text), stem, useBytes = TRUE)
}
