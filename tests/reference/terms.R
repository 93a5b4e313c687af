# Writes terms.json. Run it in this folder.
suppressMessages({ library(mgcv); library(scam); library(jsonlite) })
rows <- function(name) read.csv(paste0("data/", name, ".csv"))
case <- function(data, formula, family, fit) {
  found <- predict(fit, rows(data), se.fit = TRUE)
  list(data = data, formula = formula, family = family, link = c(found$fit), std_error = c(found$se.fit))
}
write.csv(data.frame(temperature = c(nottem), month = c(cycle(nottem))), "data/nottem.csv", row.names = FALSE)
write.csv(quakes, "data/quakes.csv", row.names = FALSE)
reml <- function(formula, family, data, ...) gam(formula, family, rows(data), method = "REML", ...)
cases <- list(
  case("wesdr", "ret ~ te(dur, gly)", "binomial", reml(ret ~ te(dur, gly, k = 8), binomial, "wesdr")),
  case("wesdr", "ret ~ dur + te(bmi, gly)", "binomial", reml(ret ~ dur + te(bmi, gly, k = 8), binomial, "wesdr")),
  case("quakes", "log(stations) ~ te(mag, depth)", "gaussian",
       reml(log(stations) ~ te(mag, depth, k = 8), gaussian, "quakes")),
  case("nottem", "temperature ~ s(month, period=12)", "gaussian",
       reml(temperature ~ s(month, bs = "cc", k = 13), gaussian, "nottem", knots = list(month = 0:12))),
  case("wesdr", "ret ~ dur + s(gly, shape='increasing')", "binomial",
       scam(ret ~ dur + s(gly, bs = "mpi"), binomial, rows("wesdr"))),
  case("wesdr", "ret ~ gly + s(bmi, shape='increasing')", "binomial",
       scam(ret ~ gly + s(bmi, bs = "mpi"), binomial, rows("wesdr"))),
  case("quakes", "stations ~ s(mag, shape='increasing')", "gaussian",
       scam(stations ~ s(mag, bs = "mpi"), gaussian, rows("quakes")))
)
write_json(cases, "terms.json", auto_unbox = TRUE, digits = I(5))
