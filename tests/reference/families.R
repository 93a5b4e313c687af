# Writes families.json, and the data files that only it uses. Run from this folder.
suppressMessages({
  library(MASS); library(glmmTMB); library(mgcv); library(numDeriv); library(jsonlite)
})

store <- function(table, file) write.csv(table, file.path("data", file), row.names = FALSE, quote = FALSE)
store(setNames(quine, c("ethnicity", "sex", "age", "learner", "days")), "quine.csv")
store(warpbreaks, "warpbreaks.csv")
store(with(housing, data.frame(satisfaction = as.integer(Sat), influence = Infl, type = Type,
                               contact = Cont, residents = Freq)), "housing.csv")
store(with(na.omit(airquality), data.frame(ozone = Ozone, solar = Solar.R, temp = Temp, wind = Wind)),
      "ozone.csv")
store(with(as.data.frame(Seatbelts), data.frame(killed = DriversKilled, law, petrol = round(PetrolPrice, 6),
                                                log_kms = round(log(kms), 6))), "seatbelts.csv")

TIGHT <- glm.control(epsilon = 1e-15, maxit = 1000)

# A case's description, with its rows and columns read back from the stored file.
problem <- function(name, file, formula, family, link, ...) {
  about <- list(name = name, data = file, formula = formula, family = family, link = link, ...)
  d <- read.csv(file.path("data", file), stringsAsFactors = TRUE)
  parts <- interpret.gam(as.formula(formula))
  x <- model.matrix(parts$pf, d)
  labels <- sub("(Intercept)", "Intercept", colnames(x), fixed = TRUE)
  for (column in names(Filter(is.factor, d))) for (level in levels(d[[column]]))
    labels[labels == paste0(column, level)] <- sprintf("%s[T.%s]", column, level)
  column <- function(option, otherwise) if (is.null(about[[option]])) otherwise else d[[about[[option]]]]
  outcome <- parts$response
  if (!is.null(about[["trials"]])) outcome <- sprintf("cbind(%s, %s - %1$s)", outcome, about$trials)
  terms <- sub("s\\((\\w+)\\)", "s(\\1, bs = 'cr', k = 20)", sub(".*~", "", formula))
  if (!is.null(about[["offset"]])) terms <- sprintf("%s + offset(%s)", terms, about$offset)
  list(about = c(about, n = nrow(d)), d = d, x = x, labels = labels, y = d[[parts$response]],
       trials = column("trials", 1), offset = column("offset", 0), counts = column("freq_weights", 1),
       formula = as.formula(paste(outcome, "~", terms)))
}

named <- function(values, labels) as.list(setNames(as.numeric(values), labels))
errors <- function(covariance, labels) named(sqrt(diag(as.matrix(covariance)))[seq_along(labels)], labels)
mean_at <- function(p, b) make.link(p$about$link)$linkinv(drop(p$x %*% b[seq_len(ncol(p$x))]) + p$offset)

# Inverse observed information of a written-out likelihood, which also checks the peer's maximum.
# Differences are taken along the axes of `rough`, so that the columns' units cost no digits.
observed <- function(loglik, at, rough, claimed) {
  axes <- t(chol(rough))
  along <- function(t) loglik(at + drop(axes %*% t))
  steps <- list(eps = 0.05)
  stopifnot(abs(loglik(at) - claimed) < 1e-6, abs(grad(along, 0 * at, method.args = steps)) < 1e-4)
  axes %*% solve(-hessian(along, 0 * at, method.args = steps), t(axes))
}
bordered <- function(covariance, variance) rbind(cbind(covariance, 0), c(0 * covariance[1, ], variance))

answer <- function(p, peer, b, loglik, information, se, ...) c(
  p$about, list(peer = peer, coef = named(b, p$labels), loglik = as.numeric(loglik),
                information = information, se = se[[paste0("se_", information)]]), se, list(...))

one_parameter <- function(...) {
  p <- problem(...)
  link <- make.link(p$about$link)
  start <- c(link$linkfun(mean(p$y / p$trials)), rep(0, ncol(p$x) - 1))
  family <- get(p$about$family)(p$about$link)
  fit <- suppressWarnings(glm(p$formula, family, p$d, start = start, control = TIGHT))
  stopifnot(fit$converged, !fit$boundary)
  loglik <- function(b) sum(switch(p$about$family,
    binomial = dbinom(p$y, p$trials, mean_at(p, b), log = TRUE),
    poisson = dpois(p$y, mean_at(p, b), log = TRUE)))
  answer(p, "stats::glm", coef(fit), logLik(fit), "expected", list(
    se_expected = errors(vcov(fit), p$labels),
    se_observed = errors(observed(loglik, coef(fit), vcov(fit), logLik(fit)), p$labels)))
}

# A barrier method finds the rows fitted at 0 or 1, and Newton's method then climbs with those held.
on_boundary <- function(...) {
  p <- problem(...)
  is_log <- p$about$link == "log"
  sizes <- sqrt(colMeans(p$x^2))
  x <- sweep(p$x, 2, sizes, "/")
  event <- p$y == 1
  chance <- function(b) if (is_log) exp(drop(x %*% b)) else drop(x %*% b)
  loglik <- function(b) sum(log(ifelse(event, chance(b), 1 - chance(b))))
  slopes <- function(m) if (is_log) ifelse(event, 1, -m / (1 - m)) else ifelse(event, 1 / m, -1 / (1 - m))
  bends <- function(m) if (is_log) ifelse(event, 0, m / (1 - m)^2) else slopes(m)^2
  score <- function(b) drop(crossprod(x, slopes(chance(b))))
  # The constraints are ui %*% b >= ci.
  ui <- if (is_log) -x else rbind(x, -x)
  ci <- if (is_log) rep(0, nrow(x)) else rep(c(0, -1), each = nrow(x))
  b <- c(make.link(p$about$link)$linkfun(mean(p$y)), rep(0, ncol(x) - 1))
  for (mu in 10^-(0:10)) for (step in 1:50) {
    slack <- drop(ui %*% b - ci)
    move <- solve(crossprod(x, bends(chance(b)) * x) + mu * crossprod(ui / slack),
                  score(b) + mu * colSums(ui / slack), tol = 0)
    while (any(ui %*% move < -0.9 * slack)) move <- move / 2
    b <- b + move
  }
  active <- which(ui %*% b - ci < 1e-7)
  held <- ui[active, , drop = FALSE]
  free <- Null(t(held))
  b <- b - drop(ginv(held) %*% (held %*% b - ci[active]))
  for (step in 1:5) {
    covariance <- free %*% solve(crossprod(free, crossprod(x, bends(chance(b)) * x) %*% free), t(free))
    b <- b + drop(covariance %*% score(b))
  }
  # The likelihood is concave, so the Karush-Kuhn-Tucker conditions prove the maximum.
  multipliers <- -drop(ginv(t(held)) %*% score(b))
  stopifnot(multipliers > 0, abs(score(b) + crossprod(held, multipliers)) < 1e-7, ui %*% b - ci > -1e-12)
  c(p$about, list(peer = "log barrier, then Newton on the active constraints",
                  coef = named(b / sizes, p$labels), loglik = loglik(b),
                  boundary_rows = I(sort(unname((active - 1) %% nrow(x)))),
                  se_held = errors(covariance / outer(sizes, sizes), p$labels)))
}

gaussian_log <- function(...) {
  p <- problem(...)
  fit <- glm(p$formula, gaussian("log"), p$d, control = TIGHT)
  variance <- summary(fit)$dispersion
  loglik <- function(b) sum(dnorm(p$y, mean_at(p, b), sqrt(variance), log = TRUE))
  answer(p, "stats::glm", coef(fit), logLik(fit), "expected", list(
    se_expected = errors(vcov(fit), p$labels),
    se_observed = errors(observed(loglik, coef(fit), vcov(fit), loglik(coef(fit))), p$labels)),
    dispersion = variance)
}

negative_binomial <- function(...) {
  p <- problem(...)
  fit <- glm.nb(p$formula, p$d, control = glm.control(epsilon = 1e-12, maxit = 200))
  loglik <- function(b) sum(dnbinom(p$y, size = tail(b, 1), mu = mean_at(p, b), log = TRUE))
  covariance <- observed(loglik, c(coef(fit), fit$theta), bordered(vcov(fit), fit$SE.theta^2), logLik(fit))
  answer(p, "MASS::glm.nb", coef(fit), logLik(fit), "expected",
         list(se_expected = errors(vcov(fit), p$labels), se_observed = errors(covariance, p$labels)),
         theta = fit$theta, theta_se = fit$SE.theta)
}

beta_binomial <- function(...) {
  p <- problem(...)
  control <- glmmTMBControl(optimizer = optim, optArgs = list(method = "BFGS"),
                            optCtrl = list(reltol = 1e-16, maxit = 5000))
  fit <- glmmTMB(p$formula, p$d, betabinomial(p$about$link), control = control)
  loglik <- function(b) {
    shapes <- exp(tail(b, 1)) * cbind(mean_at(p, b), 1 - mean_at(p, b))
    sum(lchoose(p$trials, p$y) + lbeta(p$y + shapes[, 1], p$trials - p$y + shapes[, 2]) -
          lbeta(shapes[, 1], shapes[, 2]))
  }
  covariance <- observed(loglik, fit$fit$par, vcov(fit, full = TRUE), logLik(fit))
  answer(p, "glmmTMB", fixef(fit)$cond, logLik(fit), "observed",
         list(se_observed = errors(covariance, p$labels)), phi = sigma(fit))
}

gamma_log <- function(...) {
  p <- problem(...)
  fit <- glm(p$formula, Gamma("log"), p$d, control = TIGHT)
  shape <- gamma.shape(fit, it.lim = 100, eps.max = 1e-12)
  expected <- vcov(fit, dispersion = 1 / shape$alpha)
  loglik <- function(b) sum(dgamma(p$y, tail(b, 1), tail(b, 1) / mean_at(p, b), log = TRUE))
  at <- c(coef(fit), shape$alpha)
  answer(p, "stats::glm, MASS::gamma.shape", coef(fit), loglik(at), "expected", list(
    se_expected = errors(expected, p$labels),
    se_observed = errors(observed(loglik, at, bordered(expected, shape$SE^2), loglik(at)), p$labels),
    se_pearson = errors(vcov(fit), p$labels)),
    shape = shape$alpha, shape_se = shape$SE, dispersion = summary(fit)$dispersion)
}

ordinal <- function(...) {
  p <- problem(...)
  p$labels <- p$labels[-1]
  x <- p$x[, -1]
  counts <- p$counts
  fit <- polr(factor(p$y) ~ x, weights = counts, Hess = TRUE, control = list(reltol = 1e-16, maxit = 5000),
              method = sub("logit", "logistic", p$about$link))
  slopes <- seq_len(ncol(x))
  chances <- function(b) {
    below <- make.link(p$about$link)$linkinv(outer(-drop(x %*% b[slopes]), b[-slopes], "+"))
    cbind(below, 1) - cbind(0, below)
  }
  loglik <- function(b) sum(counts * log(chances(b)[cbind(seq_along(p$y), p$y)]))
  at <- c(coef(fit), fit$zeta)
  covariance <- observed(loglik, at, vcov(fit), logLik(fit))
  changes <- jacobian(function(b) c(chances(b)), at)
  expected <- solve(crossprod(changes, counts / c(chances(at)) * changes))
  answer(p, "MASS::polr", coef(fit), logLik(fit), "observed",
         list(se_expected = errors(expected, p$labels), se_observed = errors(covariance, p$labels)),
         cut_points = unname(fit$zeta), cut_points_se = unname(sqrt(diag(covariance))[-slopes]))
}

with_curve <- function(theirs, ...) {
  p <- problem(...)
  fit <- gam(p$formula, theirs, p$d, method = "REML",
             control = gam.control(epsilon = 1e-12, newton = list(conv.tol = 1e-9)))
  linear <- seq_along(p$labels)[-1]
  first <- predict(fit, p$d[1:25, ], se.fit = TRUE)
  mu <- fitted(fit)
  extra <- switch(p$about$family,
    binomial = list(loglik = sum(dbinom(p$y, p$trials, mu, log = TRUE))),
    negative_binomial = list(theta = fit$family$getTheta(TRUE), loglik = as.numeric(logLik(fit))),
    gamma = list(dispersion = fit$sig2, shape = 1 / fit$reml.scale,
                 loglik = sum(dgamma(p$y, 1 / fit$reml.scale, 1 / fit$reml.scale / mu, log = TRUE))))
  c(p$about, list(peer = "mgcv::gam", basis_size = 20, coef = named(coef(fit)[linear], p$labels[linear]),
                  information = "expected", se = named(sqrt(diag(fit$Vp))[linear], p$labels[linear]),
                  edf = sum(fit$edf[-seq_along(p$labels)]), edf_total = sum(fit$edf),
                  deviance = deviance(fit), eta = as.numeric(first$fit), eta_se = as.numeric(first$se.fit)),
    extra)
}

of_kind <- function(kind, ...) lapply(list(...), function(case) append(case, list(kind = kind), 1))
pima <- "diabetes ~ glu + bmi + ped + age"
housed <- "satisfaction ~ influence + type + contact"
ozone <- "ozone ~ solar + temp + wind"
cases <- c(
  of_kind("interior",
    one_parameter("pima_probit", "pima.csv", pima, "binomial", "probit"),
    one_parameter("pima_cloglog", "pima.csv", pima, "binomial", "cloglog"),
    one_parameter("birthwt_log", "birthwt.csv", "low ~ smoke + ht + ui", "binomial", "log"),
    one_parameter("birthwt_identity", "birthwt.csv", "low ~ smoke + ht + ui", "binomial", "identity"),
    one_parameter("down_cloglog", "down.csv", "cases ~ age", "binomial", "cloglog", trials = "births"),
    one_parameter("warpbreaks_identity", "warpbreaks.csv", "breaks ~ wool + tension", "poisson", "identity"),
    gaussian_log("ozone_gaussian_log", "ozone.csv", ozone, "gaussian", "log"),
    negative_binomial("quine_negative_binomial", "quine.csv", "days ~ ethnicity + sex + age + learner",
                      "negative_binomial", "log"),
    negative_binomial("seatbelts_negative_binomial", "seatbelts.csv", "killed ~ law + petrol",
                      "negative_binomial", "log", offset = "log_kms"),
    beta_binomial("betablocker_beta_binomial", "betablocker.csv", "deaths ~ treated",
                  "beta_binomial", "logit", trials = "total"),
    gamma_log("ozone_gamma", "ozone.csv", ozone, "gamma", "log"),
    ordinal("housing_logit", "housing.csv", housed, "ordinal", "logit", freq_weights = "residents"),
    ordinal("housing_probit", "housing.csv", housed, "ordinal", "probit", freq_weights = "residents")),
  of_kind("boundary",
    on_boundary("pima_log_boundary", "pima.csv", pima, "binomial", "log"),
    on_boundary("pima_identity_boundary", "pima.csv", pima, "binomial", "identity")),
  of_kind("smooth",
    with_curve(binomial("probit"), "wesdr_probit_smooth", "wesdr.csv", "ret ~ gly + bmi + s(dur)",
               "binomial", "probit"),
    with_curve(nb(), "ozone_negative_binomial_smooth", "ozone.csv", "ozone ~ solar + temp + s(wind)",
               "negative_binomial", "log"),
    with_curve(Gamma("log"), "ozone_gamma_smooth", "ozone.csv", "ozone ~ solar + temp + s(wind)",
               "gamma", "log")))
write_json(cases, "families.json", auto_unbox = TRUE, digits = I(12), pretty = TRUE)
