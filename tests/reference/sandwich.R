# Writes sandwich.json: heteroskedasticity-consistent standard errors. Run from this folder.
suppressMessages({ library(sandwich); library(jsonlite) })

robust <- function(name, file, formula, family, trials = NULL, offset = NULL) {
  d <- read.csv(file.path("data", file))
  theirs <- formula
  if (!is.null(trials)) theirs <- sub("^(\\w+)", sprintf("cbind(\\1, %s - \\1)", trials), theirs)
  if (!is.null(offset)) theirs <- sprintf("%s + offset(%s)", theirs, offset)
  fit <- glm(as.formula(theirs), family, d, control = glm.control(epsilon = 1e-14))
  # glm reports the weights of its last step's start, so take one more step from the maximum.
  fit <- glm(as.formula(theirs), family, d, start = coef(fit))
  labels <- sub("(Intercept)", "Intercept", names(coef(fit)), fixed = TRUE)
  errors <- function(type) as.list(setNames(sqrt(diag(vcovHC(fit, type))), labels))
  c(list(name = name, data = file, formula = formula, family = family), trials = trials, offset = offset,
    list(se = sapply(c("HC0", "HC1", "HC3"), errors, simplify = FALSE)))
}

write_json(list(
  robust("airquality", "airquality.csv", "log_ozone ~ solar + temp + wind", "gaussian"),
  robust("kyphosis", "kyphosis.csv", "kyphosis ~ age + number + start", "binomial"),
  robust("betablocker", "betablocker.csv", "deaths ~ treated", "binomial", trials = "total"),
  robust("coal", "coal.csv", "disasters ~ year", "poisson"),
  robust("seatbelts", "seatbelts.csv", "killed ~ law + petrol", "poisson", offset = "log_kms")
), "sandwich.json", auto_unbox = TRUE, digits = I(12), pretty = TRUE)
