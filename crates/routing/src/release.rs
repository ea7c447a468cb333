//! What admins have decided about a model's versions, and the steps by which they change that.

use serde::{Deserialize, Serialize};

use crate::client::Refusal;

/// This many retired versions are remembered, and as many that were rolled back.
const MAX_REMEMBERED: usize = 16;

/// Decisions are tied to a version's id, so that other contents under an old label do not inherit them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedVersion {
    pub id: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Canary {
    #[serde(flatten)]
    pub version: NamedVersion,
    pub percent: f64,
}

/// The default leaves every version open.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    /// While this is set, every version that the record does not name is held.
    pub stable: Option<NamedVersion>,
    pub canary: Option<Canary>,
    /// The version that the last step promoted, which a rollback without a name means.
    pub promoted: Option<NamedVersion>,
    /// In both lists the latest comes last.
    pub retired: Vec<NamedVersion>,
    pub rolled_back: Vec<NamedVersion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its share follows its number of workers.
    Open,
    Stable,
    Canary,
    /// It serves only while the stable version has no worker.
    Held,
    /// It serves only what no later version has a worker or room for.
    Retired,
    /// It never serves, unless a request names it.
    RolledBack,
}

impl Standing {
    pub fn label(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Stable => "stable",
            Self::Canary => "canary",
            Self::Held => "held",
            Self::Retired => "retired",
            Self::RolledBack => "rolled_back",
        }
    }
}

/// A version that has workers, as a router sees it at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct LiveVersion<'a> {
    pub id: &'a str,
    pub name: &'a str,
    /// This counts the workers that are not draining.
    pub accepting: usize,
    /// All of those workers are paused.
    pub is_paused: bool,
    /// A new job would have to wait for pages or a slot.
    pub is_full: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RolloutStep {
    Hold,
    Canary { percent: f64 },
    Promote,
    RollBack,
    Reset,
}

impl Release {
    pub fn standing(&self, id: &str) -> Standing {
        let is_it = |version: &NamedVersion| version.id == id;
        match &self.stable {
            _ if self.rolled_back.iter().any(is_it) => Standing::RolledBack,
            _ if self.retired.iter().any(is_it) => Standing::Retired,
            None => Standing::Open,
            Some(stable) if is_it(stable) => Standing::Stable,
            Some(_) if self.canary.as_ref().is_some_and(|canary| is_it(&canary.version)) => Standing::Canary,
            Some(_) => Standing::Held,
        }
    }

    /// Lists the versions that the record gives a standing, apart from the retired ones.
    pub fn decided(&self) -> impl Iterator<Item = &NamedVersion> {
        self.stable.iter().chain(self.canary.iter().map(|canary| &canary.version)).chain(&self.rolled_back)
    }

    /// Takes a step about the version with this name or id. Without one, it must be plain which version is meant.
    pub fn after(mut self, step: RolloutStep, name: Option<&str>, live: &[LiveVersion]) -> Result<Self, Refusal> {
        let named = name.map(|name| self.find(name, live)).transpose()?;
        let newcomer = self.canary.clone().map(|canary| canary.version).or_else(|| self.only(Standing::Held, live));
        match step {
            RolloutStep::Hold => {
                let version = named.or_else(|| self.established(None, live));
                self.hold(with_workers(version, live)?);
            }
            RolloutStep::Canary { percent } => self.try_out(with_workers(named.or(newcomer), live)?, percent, live)?,
            RolloutStep::Promote => self.promote(with_workers(named.or(newcomer), live)?, live),
            RolloutStep::RollBack => {
                let promoted = self.promoted.take().filter(|version| is_accepting(version, live));
                self.roll_back(named.or(newcomer).or(promoted).ok_or_else(|| unclear(live))?, live)?;
            }
            RolloutStep::Reset if named.is_some() => return Err(invalid("version", "a reset takes none".into())),
            RolloutStep::Reset => self = Self::default(),
        }
        for list in [&mut self.retired, &mut self.rolled_back] {
            list.drain(..list.len().saturating_sub(MAX_REMEMBERED));
        }
        Ok(self)
    }

    fn hold(&mut self, stable: NamedVersion) {
        self.forget(&stable);
        (self.stable, self.promoted) = (Some(stable), None);
    }

    fn try_out(&mut self, version: NamedVersion, percent: f64, live: &[LiveVersion]) -> Result<(), Refusal> {
        if !(0.0..=100.0).contains(&percent) {
            return Err(invalid("percent", "must be from 0 to 100".into()));
        }
        let Some(stable) = self.established(Some(&version), live) else {
            let message = format!("it needs one other version to run beside; `hold` names it. {}", list(live));
            return Err(invalid("version", message));
        };
        self.hold(stable);
        self.forget(&version);
        self.canary = Some(Canary { version, percent });
        Ok(())
    }

    /// This ends the hold, so that a later rolling update needs no step.
    fn promote(&mut self, version: NamedVersion, live: &[LiveVersion]) {
        let former = self.established(Some(&version), live).or_else(|| self.stable.clone());
        let mut others = self.among(live, |standing| !matches!(standing, Standing::Retired | Standing::RolledBack));
        others.extend(former);
        for other in others {
            self.forget(&other);
            self.retired.push(other);
        }
        self.forget(&version);
        (self.stable, self.canary, self.promoted) = (None, None, Some(version));
    }

    fn roll_back(&mut self, version: NamedVersion, live: &[LiveVersion]) -> Result<(), Refusal> {
        let mut heirs = self.among(live, |standing| standing != Standing::RolledBack);
        heirs.retain(|heir| heir.id != version.id);
        if heirs.is_empty() && is_accepting(&version, live) {
            let message = format!("no other version has a worker, so start one before rolling back `{}`", version.name);
            return Err(invalid("version", message));
        }
        // The hold ends, unless another version's trial goes on. What it held back must not start to serve by that.
        if self.canary.is_none() || self.standing(&version.id) != Standing::Held {
            if self.only(Standing::Stable, live).is_some_and(|stable| stable.id != version.id) {
                self.retired.extend(self.among(live, |standing| matches!(standing, Standing::Held | Standing::Canary)));
            }
            (self.stable, self.canary) = (None, None);
        }
        self.forget(&version);
        self.rolled_back.push(version);
        if self.among(live, |standing| !matches!(standing, Standing::Retired | Standing::RolledBack)).is_empty()
            && let Some(latest) = self.retired.iter().rposition(|retired| is_accepting(retired, live))
        {
            self.retired.remove(latest);
        }
        Ok(())
    }

    fn forget(&mut self, version: &NamedVersion) {
        self.canary.take_if(|canary| canary.version.id == version.id);
        self.retired.retain(|other| other.id != version.id);
        self.rolled_back.retain(|other| other.id != version.id);
    }

    /// Gives the one version that serves the model, leaving out `rival`.
    fn established(&self, rival: Option<&NamedVersion>, live: &[LiveVersion]) -> Option<NamedVersion> {
        let tiers: [&[Standing]; 3] =
            [&[Standing::Stable], &[Standing::Open, Standing::Held, Standing::Canary], &[Standing::Retired]];
        let mut tiers = tiers.into_iter().map(|tier| {
            let mut versions = self.among(live, |standing| tier.contains(&standing));
            versions.retain(|version| rival.is_none_or(|rival| rival.id != version.id));
            versions
        });
        tiers.find(|versions| !versions.is_empty()).filter(|versions| versions.len() == 1)?.pop()
    }

    fn only(&self, standing: Standing, live: &[LiveVersion]) -> Option<NamedVersion> {
        Some(self.among(live, |other| other == standing)).filter(|versions| versions.len() == 1)?.pop()
    }

    /// Lists the versions of these standings that take requests.
    fn among(&self, live: &[LiveVersion], is_wanted: impl Fn(Standing) -> bool) -> Vec<NamedVersion> {
        live.iter().filter(|it| it.accepting > 0 && is_wanted(self.standing(it.id))).map(named).collect()
    }

    /// A version that has lost its workers can still be found by what the record says of it.
    fn find(&self, name: &str, live: &[LiveVersion]) -> Result<NamedVersion, Refusal> {
        let mut known = self.decided().chain(&self.retired);
        match find_version(name, live)? {
            Some(position) => Ok(named(&live[position])),
            None => known
                .find(|it| it.id == name || it.name == name)
                .cloned()
                .ok_or_else(|| Refusal::NotFound(format!("the model has no version `{name:.256}`. {}", list(live)))),
        }
    }
}

/// Gives the position of the version with this id or name. A name that several versions have is refused.
pub fn find_version(name: &str, live: &[LiveVersion]) -> Result<Option<usize>, Refusal> {
    let Some(first) = live.iter().position(|it| it.id == name).or_else(|| live.iter().position(|it| it.name == name))
    else {
        return Ok(None);
    };
    if live[first].id != name && live.iter().any(|other| other.name == name && other.id != live[first].id) {
        return Err(invalid("version", format!("several versions are called `{name}`, so give an id. {}", list(live))));
    }
    Ok(Some(first))
}

fn named(version: &LiveVersion) -> NamedVersion {
    NamedVersion { id: version.id.into(), name: version.name.into() }
}

fn is_accepting(version: &NamedVersion, live: &[LiveVersion]) -> bool {
    live.iter().any(|other| other.id == version.id && other.accepting > 0)
}

fn with_workers(version: Option<NamedVersion>, live: &[LiveVersion]) -> Result<NamedVersion, Refusal> {
    match version {
        None => Err(unclear(live)),
        Some(version) if is_accepting(&version, live) => Ok(version),
        Some(version) => Err(invalid("version", format!("`{}` has no worker that takes requests", version.name))),
    }
}

fn unclear(live: &[LiveVersion]) -> Refusal {
    invalid("version", format!("name the one that is meant. {}", list(live)))
}

fn list(live: &[LiveVersion]) -> String {
    let entry = |it: &LiveVersion| if it.name == it.id { it.id.into() } else { format!("{} ({})", it.name, it.id) };
    if live.is_empty() {
        return "No version has a worker".into();
    }
    format!("These have workers: {}", live.iter().map(entry).collect::<Vec<String>>().join(", "))
}

fn invalid(field: &'static str, message: String) -> Refusal {
    Refusal::Invalid { field: Some(field), message }
}
