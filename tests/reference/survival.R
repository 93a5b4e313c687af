# Writes survival.json, and the data that it needs. Run it in this folder.
suppressMessages({ library(survival); library(survey); library(mgcv); library(jsonlite) })
saved <- function(d, name) { write.csv(d, paste0("data/", name, ".csv"), row.names = FALSE); d }
lungs <- saved(na.omit(transform(lung, died = status - 1, sex = c("m", "f")[sex], month = ceiling(time / 30))[
  c("time", "month", "died", "age", "sex", "ph.ecog", "wt.loss", "inst")]), "lung")
hearts <- saved(heart[c("start", "stop", "event", "age", "surgery", "transplant", "id")], "heart")
matched <- saved(infert[c("case", "spontaneous", "induced", "stratum", "pooled.stratum", "education")], "infert")
livers <- saved(na.omit(transform(pbc, died = 1 * (status == 2), site = id %% 40, region = id %% 8, w = 1 + id %% 5)[
  c("time", "died", "age", "bili", "albumin", "site", "region", "w")]), "pbc")
case <- function(data, formula, fit, ..., loglik = fit$loglik[2], more = list()) c(list(
  data = data, formula = formula, options = list(...), estimate = I(unname(coef(fit))),
  std_error = I(unname(sqrt(diag(vcov(fit))))), loglik = loglik), more)
cox <- function(name, d, text, new, time) {
  fit <- coxph(as.formula(text), d, model = TRUE)
  curve <- summary(survfit(fit, newdata = d[new, ], conf.type = "log-log"), times = time)
  case(name, text, fit, more = list(
    concordance = c(concordance(fit)$concordance, sqrt(concordance(fit)$var)), zph = I(unname(cox.zph(fit)$table[, 1])),
    row = new - 1, horizon = time, survival = c(curve$surv, curve$std.err, curve$lower, curve$upper)))
}
design <- svydesign(~site, strata = ~region, weights = ~w, data = livers)
fits <- list(
  cox("lung", lungs, "Surv(time, died) ~ age + sex + ph.ecog", 5, 365),
  cox("lung", lungs, "Surv(month, died) ~ age + wt.loss + strata(sex)", 8, 12),
  cox("heart", hearts, "Surv(start, stop, event) ~ age + surgery + transplant", 3, 200),
  cox("heart", hearts, "Surv(start, stop, event) ~ age + transplant + strata(surgery)", 3, 100),
  case("lung", "Surv(month, died) ~ age + sex", coxph(Surv(month, died) ~ age + sex, lungs, robust = TRUE), cov_type = "HC0"),
  case("pbc", "Surv(time, died) ~ age + log(bili)", svycoxph(Surv(time, died) ~ age + log(bili), design),
       weights = "w", strata = "region", psu = "site", cov_type = "linearized", loglik = NULL),
  case("infert", "case ~ spontaneous + induced + strata(stratum)", clogit(case ~ spontaneous + induced + strata(stratum), matched)),
  case("infert", "case ~ spontaneous + induced + strata(pooled.stratum)", clogit(case ~ spontaneous + induced + strata(pooled.stratum), matched)),
  case("infert", "case ~ spontaneous + induced + strata(education)", clogit(case ~ spontaneous + induced + strata(education), matched)))

additive <- function(name, d, fit, formula, column, grid) {
  new <- d[rep(1, length(grid) + 1), ]
  new[[column]] <- c(grid, median(d[[column]]))
  x <- predict(fit, new, type = "lpmatrix")
  x <- sweep(x[-nrow(x), ], 2, x[nrow(x), ])
  list(data = name, formula = formula, at = grid, link = c(x %*% coef(fit)), std_error = sqrt(rowSums(x %*% vcov(fit) * x)),
       edf = sum(fit$edf) - fit$nsdf, estimate = I(unname(coef(fit)[seq_len(fit$nsdf)])))
}
curves <- list(
  additive("pbc", livers, gam(time ~ age + s(bili, bs = "cr", k = 30), cox.ph, livers, weights = died, method = "REML"),
           "Surv(time, died) ~ age + s(bili)", "bili", c(0.5, 1, 2, 4, 8, 16)),
  additive("lung", lungs, gam(cbind(time, as.integer(factor(sex))) ~ age + s(wt.loss, bs = "cr", k = 20), cox.ph, lungs, weights = died, method = "REML"),
           "Surv(time, died) ~ age + s(wt.loss) + strata(sex)", "wt.loss", c(-5, 0, 10, 20, 30)))
write_json(list(fits = fits, curves = curves), "survival.json", digits = 10, auto_unbox = TRUE, pretty = TRUE, null = "null")
