# Writes breaks.json. Run it in this folder.
suppressMessages({ library(strucchange); library(segmented); library(jsonlite) })
read <- function(name) { d <- read.csv(paste0("data/", name)); d$row <- seq_len(nrow(d)); d }

steps <- function(name, outcome, shape, least) lapply(1:5, function(breaks) {
  d <- read(name)
  model <- as.formula(paste(outcome, if (shape == "step") "~ 1" else "~ row"))
  found <- breakpoints(breakpoints(model, data = d, h = least, breaks = 5), breaks = breaks)
  list(kind = "steps", data = name, formula = paste(outcome, "~ 1"), shape = shape,
       least = least, locations = I(found$breakpoints))
})

kinks <- function(name, formula, at, family, trials = NULL) lapply(2:3, function(breaks) {
  set.seed(1)
  d <<- read(name)
  theirs <- if (is.null(trials)) formula else
    sub("^(\\w+)", paste0("cbind(\\1, ", trials, " - \\1)"), formula)
  plain <- do.call(glm, list(as.formula(theirs), family, quote(d)))
  fit <- suppressWarnings(segmented(plain, as.formula(paste("~", at)), npsi = breaks))
  list(kind = "kinks", data = name, formula = formula, at = at, family = family, trials = trials,
       breaks = breaks, locations = I(unname(fit$psi[, 2])), loglik = as.numeric(logLik(fit)))
})

cases <- c(
  steps("nile.csv", "flow", "step", 10), steps("seatbelts.csv", "killed", "step", 12),
  steps("coal.csv", "disasters", "step", 5), steps("airquality.csv", "temp", "step", 8),
  steps("nile.csv", "flow", "step_slope", 10), steps("seatbelts.csv", "petrol", "step_slope", 19),
  kinks("down.csv", "cases ~ age", "age", "binomial", "births"),
  kinks("wesdr.csv", "ret ~ gly + dur", "dur", "binomial"),
  kinks("coal.csv", "disasters ~ year", "year", "poisson"),
  kinks("nile.csv", "flow ~ year", "year", "gaussian"),
  kinks("airquality.csv", "log_ozone ~ wind + temp", "temp", "gaussian"),
  kinks("seatbelts.csv", "petrol ~ row", "row", "gaussian")
)
write_json(cases, "breaks.json", auto_unbox = TRUE, digits = 10, null = "null")
